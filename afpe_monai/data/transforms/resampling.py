"""Resizing, cropping and thinning images, and cutting clips, with affines that follow."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import MultiSampleTrait, Randomizable, Transform
from torch import Tensor
from torch.nn import functional

from afpe_monai.data.transforms.base import ImageTransform, Sample, centred, name_of, regridded, take
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)

PLANES_AT_ONCE = 32
MAX_RESAMPLED_FRAMES = 50_000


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


@dataclass
class ResampleFramesd(ImageTransform):
    """Take the frame nearest to each tick of a steady `rate` per second; by default the video's mean rate."""

    rate: float | None = None

    def apply(self, image: MetaTensor, sample: Sample) -> MetaTensor:
        times, mean_interval = image.meta["timestamps"], float(image.affine[0, 0])
        interval = 1 / self.rate if self.rate else mean_interval
        count = round(times[-1] / interval) + 1
        if count > MAX_RESAMPLED_FRAMES:
            raise InputError(f"{name_of(sample)} lasts {times[-1]:.0f} s, which is too long. Cut it.")
        ticks = np.arange(count) * interval
        nearest = np.searchsorted((times[:-1] + times[1:]) / 2, ticks)
        steady = regridded(image, image.as_tensor()[:, nearest], [0], [interval / mean_interval])
        steady.meta["timestamps"] = ticks
        return steady


@dataclass
class _ClipCutter(Transform):
    """Clips of `frames` frames, `stride` apart. Past the video's end, frames hold the value `fill`."""

    frames: int
    stride: int
    fill: float

    def last_start(self, video: MetaTensor) -> int:
        return video.shape[1] - 1 - (self.frames - 1) * self.stride

    def cut(self, sample: Sample, start: int) -> dict[str, Any]:
        video = sample["image"]
        pixels = video.as_tensor()[:, start :: self.stride][:, : self.frames].float()
        pixels = functional.pad(pixels, [0, 0, 0, 0, 0, self.frames - pixels.shape[1]], value=self.fill)
        return {**sample, "image": centred(regridded(video, pixels, [start], [self.stride]))}


@dataclass
class Clipsd(_ClipCutter, MultiSampleTrait):
    """Up to `count` clips, spread evenly from the first frame to the last."""

    count: int

    def __post_init__(self) -> None:
        self._warned: set[str] = set()

    def __call__(self, data: Sample) -> list[dict[str, Any]]:
        last, name = self.last_start(data["image"]), name_of(data)
        if last < 0 and name not in self._warned:
            self._warned.add(name)
            logger.warning("%s is shorter than one clip, so it is padded with blank frames.", name)
        starts = np.unique(np.linspace(0, max(last, 0), self.count).round()).astype(int)
        return [self.cut(data, start) for start in starts.tolist()]


class RandClipd(_ClipCutter, Randomizable):
    """One clip from a random start."""

    def __call__(self, data: Sample) -> dict[str, Any]:
        return self.cut(data, self.R.randint(max(self.last_start(data["image"]), 0) + 1))
