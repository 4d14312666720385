"""Cutting videos into clips by time."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
from monai.data import MetaTensor
from monai.transforms import MultiSampleTrait, Randomizable, Transform
from torch.nn import functional

from afpe_monai.data.transforms.base import ImageTransform, Sample, centred, name_of, regridded
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)

MAX_RESAMPLED_FRAMES = 50_000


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
