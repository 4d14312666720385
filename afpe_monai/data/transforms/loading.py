"""From a file to the part of it that the network should see."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from afpe_monai.data.masks import bounding_box, labels_of
from afpe_monai.data.scans import MASK, ScanType, scan_type
from afpe_monai.data.transforms.base import ImageTransform, Sample, name_of, take, with_pixels
from afpe_monai.data.transforms.scaling import warn_if_blank
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)

FEW_VOXELS = 27


@dataclass
class LoadScand(ImageTransform):
    """Read "image", a path or a volume in memory, into a `MetaTensor` in one fixed axis order.

    Args:
        kind: Which reader to use.
        spacing: mm per voxel, for all spatial axes or for each, of scans whose file and case state none.
        needs_spacing: Refuse a scan that is left without a spacing.
    """

    kind: str
    spacing: float | Sequence[float] | None = None
    needs_spacing: bool = False

    def apply(self, image: Any, sample: Sample) -> MetaTensor:
        kind = scan_type(self.kind)
        if isinstance(image, np.ndarray) and kind.from_array:
            scan = kind.from_array(image, name_of(sample))
            scan.meta["in_memory"] = True
        else:
            scan = _read(kind, image, sample)
        if scan.meta["has_spacing"]:
            return scan
        spacing, axes = sample.get("spacing") or self.spacing, kind.spatial_axes
        if spacing is not None:
            if np.size(spacing) not in (1, len(axes)):
                raise InputError(
                    f"{name_of(sample)} has {len(axes)} spatial axes; got the spacing {spacing}."
                )
            steps = scan.affine[:-1, axes]
            scan.affine[:-1, axes] = steps / steps.norm(dim=0) * torch.tensor(spacing, dtype=steps.dtype)
            scan.meta["has_spacing"] = True
        elif self.needs_spacing:
            raise InputError(f"{name_of(sample)} states no spacing. Give it in mm, as in --spacing 0.7.")
        return scan


@dataclass
class Standardized(ImageTransform):
    """`(image - mean) / std` in float32, without the per-call overhead of `NormalizeIntensityd`."""

    mean: float
    std: float

    def apply(self, image: MetaTensor, sample: Sample) -> MetaTensor:
        return with_pixels(image, (image.as_tensor().float() - self.mean).div_(self.std))


@dataclass
class CropToMaskd(ImageTransform):
    """Cut out the bounding box of "mask_label" (by default of every label) in the file "mask", if any.

    Args:
        widest_mm: Warn when a volume without a mask is wider than this, and so is no single object.
    """

    widest_mm: float | None = None

    def apply(self, image: MetaTensor, sample: Sample) -> MetaTensor:
        if sample.get("mask") is None:
            width = image.shape[1] * float(image.affine[:3, 0].norm())
            if self.widest_mm and image.meta["has_spacing"] and width > self.widest_mm:
                logger.warning(
                    "%s is %.0f mm wide, but the network knows single organs. Give --mask to cut them out.",
                    name_of(sample),
                    width,
                )
            return image
        mask = _read(MASK, sample["mask"], sample)
        both_placed = mask.meta["has_spacing"] and image.meta["has_spacing"]
        tolerance = 0.1 * float(image.affine[:3, :3].norm(dim=0).min())
        if mask.shape != image.shape or (
            both_placed and not mask.affine.allclose(image.affine, atol=tolerance)
        ):
            raise InputError(f"{sample['mask']} is not on the grid of {name_of(sample)}. Resample it first.")
        selected = select_label(mask, sample)
        if (count := np.count_nonzero(selected)) < FEW_VOXELS:
            logger.warning("%s has only %d voxel(s), too few to tell anything by.", name_of(sample), count)
        crop = take(image, bounding_box(selected))
        crop.meta["cut_out"] = True
        warn_if_blank(crop, sample)
        return crop


def _read(kind: ScanType, path: Path | str, sample: Sample) -> MetaTensor:
    opened = sample.get("opened", {})
    if (kind.name, path) not in opened:
        opened[kind.name, path] = kind.read(Path(path))
    return opened[kind.name, path]


def select_label(mask: MetaTensor, sample: Sample) -> np.ndarray:
    """Where `mask` holds the sample's "mask_label", or any label if it names none."""
    values, label = mask.as_tensor()[0].numpy(), sample.get("mask_label")
    if label is None:
        labels_of(values, f"The mask of {name_of(sample)}")  # an image would pass for one large shape
    selected = values != 0 if label is None else values == label
    if not selected.any():
        raise InputError(f"The mask of {name_of(sample)} has no label {label}.")
    return selected
