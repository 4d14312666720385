"""Changing an image's grid while its affine keeps telling the truth."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from monai.data import MetaTensor
from monai.transforms import Randomizable
from torch import Tensor
from torch.nn import functional

from afpe_monai.data.transforms.base import ImageTransform, Sample, centred, regridded, take
from afpe_monai.errors import InputError

PLANES_AT_ONCE = 32


@dataclass
class FitSized(ImageTransform):
    """Resize an image of values in 0–255, make it compact for the cache, and put the origin at its centre.

    Args:
        size: Voxels along all axes or along each; `None` leaves an axis as it is.
        enlarge: Whether an axis that is shorter than that is stretched, for all axes or for each.
    """

    size: int | Sequence[int | None]
    enlarge: bool | Sequence[bool] = True

    def apply(self, image: MetaTensor, sample: Sample) -> MetaTensor:
        old = list(image.shape[1:])
        size, enlarge = _per_axis(self.size, len(old), "size"), _per_axis(self.enlarge, len(old), "enlarge")
        new = [
            wanted if wanted and (stretch or wanted < count) else count
            for count, wanted, stretch in zip(old, size, enlarge, strict=True)
        ]
        pixels = resize_planes(image.as_tensor(), new[-2:])
        if new[0] != pixels.shape[1]:
            pixels = resize_planes(pixels.transpose(1, 2), [new[0], new[2]]).transpose(1, 2)
        step = [before / after for before, after in zip(old, new, strict=True)]
        start = [(width - 1) / 2 for width in step]  # The outer faces stay, so the first centre moves.
        return centred(regridded(image, compact(pixels, image), start, step))


@dataclass
class DropSlicesd(ImageTransform):
    """Keep every `step`-th slice of the last axis, as the paper does to simulate thick slices."""

    step: int

    def apply(self, image: MetaTensor, sample: Sample) -> MetaTensor:
        return _every(image, self.step, 0)


@dataclass
class RandDropSlicesd(ImageTransform, Randomizable):
    """Thin a mask by a random step up to `max_step`, from a random slice, unless that would empty it."""

    max_step: int

    def apply(self, image: MetaTensor, sample: Sample) -> MetaTensor:
        step = self.R.randint(1, self.max_step + 1)
        thinned = _every(image, step, self.R.randint(step))
        return thinned if thinned.as_tensor().numpy().any() else image


@dataclass
class RandCropd(ImageTransform, Randomizable):
    """Cut out up to `size` voxels, along all axes or each. `RandSpatialCropd` takes several times as long."""

    size: int | Sequence[int | None]

    def apply(self, image: MetaTensor, sample: Sample) -> MetaTensor:
        shape, region = image.as_tensor().shape[1:], []
        for count, size in zip(shape, _per_axis(self.size, len(shape), "size"), strict=True):
            start = self.R.randint(max(count - (size or count), 0) + 1)
            region.append(slice(start, start + (size or count)))
        return take(image, region)


def compact(pixels: Tensor, source: Tensor) -> Tensor:
    """Values of 0–255 as bytes, unless their `source` is float16, as after a wide window."""
    if source.dtype == torch.float16:
        return pixels.half()
    return (pixels.round() if pixels.is_floating_point() else pixels).to(torch.uint8)


def _per_axis(value: Any, axes: int, name: str) -> Sequence[Any]:
    values = value if hasattr(value, "__len__") else [value] * axes
    if len(values) != axes:
        raise InputError(
            f"The image has {axes} axes, but {name} is {value}. Give one value, or one for each."
        )
    return values


def _every(image: MetaTensor, step: int, first: int) -> MetaTensor:
    if step == 1:
        return image
    return take(image, [*[slice(None)] * (image.dim() - 2), slice(first, None, step)])


def resize_planes(pixels: Tensor, size: list[int]) -> Tensor:
    """Resize the last two axes, a few planes at a time so that a long video never exists as floats."""
    if list(pixels.shape[-2:]) == size:
        return pixels
    planes = pixels.reshape(-1, 1, *pixels.shape[-2:]).split(PLANES_AT_ONCE)
    resized = [functional.interpolate(part.float(), size, mode="bilinear", antialias=True) for part in planes]
    return torch.cat(resized).reshape(*pixels.shape[:-2], *size)
