"""From a case's files to one image."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from afpe_monai.data.channels import join_pictures, join_volumes
from afpe_monai.data.label_map import LabelMap
from afpe_monai.data.scan import Scan
from afpe_monai.data.scans import VIDEO, ScanType, scan_type
from afpe_monai.data.spacing import with_spacing
from afpe_monai.data.transforms.base import ImageTransform, Sample, name_of, once, scan_name_of, with_pixels
from afpe_monai.errors import InputError


@dataclass
class LoadScand(ImageTransform):
    """Read "image", a path or a `Scan`, into a `MetaTensor` in one fixed axis order.

    The paths under "channels", if any, follow it as further channels on its grid.

    Args:
        kind: Which reader to use.
        spacing: mm per voxel, for all spatial axes or for each, of scans whose file and case state none.
        needs_spacing: Refuse a scan that is left without a spacing.
        num_channels: Refuse a case with another number of channels.
        colour: Give a picture's red, green and blue. Any other scan's grey values serve for all three.
    """

    kind: str
    spacing: float | Sequence[float] | None = None
    needs_spacing: bool = False
    num_channels: int | None = None
    colour: bool = False

    def apply(self, image: Any, sample: Sample) -> MetaTensor:
        return once(sample, repr(self), lambda: self._load(image, sample), of=image)

    def _load(self, image: Any, sample: Sample) -> MetaTensor:
        kind = scan_type(self.kind)
        scan = _read(kind, image, sample, self.colour)
        if self.colour:
            scan = _in_colour(scan, sample)
        if further := sample.get("channels"):
            if kind.is_label_map:
                raise InputError(
                    f"{name_of(sample)} lists channels, but a label map has none. Leave them out."
                )
            join = join_volumes if kind.has_slices else join_pictures
            images = [scan, *(kind.load(each) for each in further)]
            pixels, meta = join(images, [scan_name_of(sample), *map(str, further)])
            scan = with_pixels(scan, pixels, **meta)
        if self.num_channels not in (None, len(scan)) and not kind.is_label_map:
            raise InputError(
                f"{scan_name_of(sample)} has {len(scan)} channel(s), but the bundle takes "
                f"{self.num_channels}. {_channel_mend(kind, self.num_channels)}"
            )
        if not scan.meta["has_spacing"]:
            self._set_spacing(scan, (VIDEO if "timestamps" in scan.meta else kind).spatial_axes, sample)
        return scan

    def _set_spacing(self, scan: MetaTensor, axes: list[int], sample: Sample) -> None:
        spacing, name = sample.get("spacing") or self.spacing, scan_name_of(sample)
        if spacing is None and not self.needs_spacing:
            return
        affine = torch.from_numpy(with_spacing(scan.affine.numpy(), axes, spacing, name))
        if "original_affine" in scan.meta:
            original = torch.as_tensor(scan.meta["original_affine"], dtype=affine.dtype)
            scan.meta["original_affine"] = affine @ scan.affine.inverse() @ original
        scan.meta.update(affine=affine, has_spacing=True, spacing_was_given=True)


@dataclass
class Standardized(ImageTransform):
    """`(image - mean) / std` in float32, without the per-call overhead of `NormalizeIntensityd`."""

    mean: float
    std: float

    def apply(self, image: MetaTensor, sample: Sample) -> MetaTensor:
        return with_pixels(image, (image.as_tensor().float() - self.mean).div_(self.std))


def read_label_map(path: Path | Scan, sample: Sample) -> LabelMap:
    """The file's label map, which the sample brings along if it was read to find the cases."""
    packed = sample.get("label_map")
    if packed is not None and packed.path == path:
        return packed.unpack()
    return LabelMap(scan_type("mask").load(path), str(path))


def label_map_of(mask: MetaTensor, sample: Sample) -> LabelMap:
    """One for all the cases of a mask, so that its labels are searched for once."""
    return once(sample, "label_map", lambda: LabelMap(mask, f"The mask of {name_of(sample)}"), of=mask)


def _read(kind: ScanType, image: Any, sample: Sample, colour: bool) -> MetaTensor:
    if isinstance(image, np.ndarray) and kind.from_array:
        scan = kind.from_array(image, name_of(sample))
        scan.meta["in_memory"] = True
        return scan
    if kind.is_label_map:
        label_map = read_label_map(image, sample)
        return once(sample, "label_map", lambda: label_map, of=label_map.image).image
    return kind.load(image, name_of(sample), colour)


def _in_colour(scan: MetaTensor, sample: Sample) -> MetaTensor:
    if sample.get("channels"):
        raise InputError(f"{name_of(sample)} has several images, and colour takes one. Give --colour False.")
    return with_pixels(scan, torch.cat([scan.as_tensor()] * 3)) if len(scan) == 1 else scan


def _channel_mend(kind: ScanType, wanted: int | None) -> str:
    if wanted == 1:
        return "Give one image for each case."
    one_file = f", or one 4D file of {wanted} volumes" * kind.has_slices
    return f"Give a --manifest with a column for each of the bundle's `channels`{one_file}."
