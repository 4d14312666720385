"""Changing an image's grid while its affine keeps telling the truth."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from monai.data import MetaTensor
from monai.transforms import Randomizable
from torch import Tensor
from torch.nn import functional

from afpe_monai.data.transforms.base import ImageTransform, Sample, centred, regridded, take

PLANES_AT_ONCE = 32


@dataclass
class FitSized(ImageTransform):
    """Resize an image of values in 0–255, round it to bytes for the cache, and put the origin at its centre.

    Args:
        size: Voxels along each axis; `None` leaves an axis as it is.
        enlarge: Whether an axis that is shorter than that is stretched, for all axes or for each.
    """

    size: Sequence[int | None]
    enlarge: bool | Sequence[bool] = True

    def apply(self, image: MetaTensor, sample: Sample) -> MetaTensor:
        old = list(image.shape[1:])
        enlarge = [self.enlarge] * len(old) if isinstance(self.enlarge, bool) else self.enlarge
        new = [
            wanted if wanted and (stretch or wanted < count) else count
            for count, wanted, stretch in zip(old, self.size, enlarge, strict=True)
        ]
        pixels = _resize_planes(image.as_tensor(), new[-2:])
        if new[0] != pixels.shape[1]:
            pixels = _resize_planes(pixels.transpose(1, 2), [new[0], new[2]]).transpose(1, 2)
        pixels = pixels.round() if pixels.is_floating_point() else pixels
        step = [before / after for before, after in zip(old, new, strict=True)]
        return centred(regridded(image, pixels.to(torch.uint8), [0] * len(old), step))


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
    """Cut out up to `size` voxels along each axis. `RandSpatialCropd` takes several times as long."""

    size: int

    def apply(self, image: MetaTensor, sample: Sample) -> MetaTensor:
        starts = [self.R.randint(max(count - self.size, 0) + 1) for count in image.as_tensor().shape[1:]]
        return take(image, [slice(start, start + self.size) for start in starts])


def _every(image: MetaTensor, step: int, first: int) -> MetaTensor:
    if step == 1:
        return image
    return take(image, [*[slice(None)] * (image.dim() - 2), slice(first, None, step)])


def _resize_planes(pixels: Tensor, size: list[int]) -> Tensor:
    """Resize the last two axes, a few planes at a time so that a long video never exists as floats."""
    if list(pixels.shape[-2:]) == size:
        return pixels
    planes = pixels.reshape(-1, 1, *pixels.shape[-2:]).split(PLANES_AT_ONCE)
    resized = [functional.interpolate(part.float(), size, mode="bilinear", antialias=True) for part in planes]
    return torch.cat(resized).reshape(*pixels.shape[:-2], *size)
