"""What a scan's values say about their unit."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

PERCENTILES = (0.5, 99.5)
RANGES = {"as_is": (0, 255), "unit": (0, 1)}
BY_MODALITY = {"CT": "hu", "MR": "percentile", "PT": "percentile", "NM": "percentile"}
SAMPLED_VOXELS = 2**20
OVERSHOOT = 0.03  # How far resampling takes values past their range, as a part of that range.
SMALL = 32  # Z-scores and uptake values lie below it.
BRIGHTEST_SOFT_TISSUE = 500  # HU, with contrast.


@dataclass
class Values:
    """One channel of a scan, and its DICOM modality if it has one."""

    voxels: np.ndarray
    modality: str = ""

    @cached_property
    def extremes(self) -> tuple[float, float]:
        return float(self.voxels.min()), float(self.voxels.max())

    @cached_property
    def sample(self) -> np.ndarray:
        return thinned(self.voxels, SAMPLED_VOXELS)

    @cached_property
    def bulk(self) -> tuple[float, float]:
        """The range without stray voxels."""
        return percentile_range(self.sample)

    @cached_property
    def is_whole(self) -> bool:
        return np.array_equal(self.sample, self.sample.round())

    @property
    def is_constant(self) -> bool:
        return self.extremes[0] == self.extremes[1]

    @property
    def are_small_fractions(self) -> bool:
        """As in PET or z-scores. They lie within 0–255, but are no grey values."""
        return self.bulk[0] >= -SMALL and self.bulk[1] <= SMALL and not self.is_whole

    @cached_property
    def has_offset(self) -> bool:
        """Whether it looks like CT with 1024 added: much tissue near 1050, and no fat or lung below 0."""
        values = self.sample
        if np.mean((values > -900) & (values < -100)) > 1e-3:
            return False
        return np.mean(abs(values - 1050) < 150) > max(
            0.4 * np.mean(values > 200), 0.05 * np.mean(values > -1100)
        )

    @property
    def may_be_hu(self) -> bool:
        """Whether it is evidently in HU, or could be a cut-out of soft tissue, which 8 bits put near 128."""
        if (guess := self.guess()) != "as_is" or self.modality in BY_MODALITY:
            return guess == "hu"
        return self.extremes[0] != 0 and self.extremes[1] < 250 and float(np.median(self.sample)) < 100

    def resembles(self, trained: Mapping[str, Any]) -> bool:
        """Whether it is of a kind that the training scans were, and if that is not HU, in their range."""
        room = (trained["high"] - trained["low"]) / 2
        is_near = trained["low"] - room <= self.bulk[0] and self.bulk[1] <= trained["high"] + room
        return self.guess() in trained["scales"] and (is_near or self.guess() == "hu")

    def guess(self) -> str:
        """The `intensity` that suits these values."""
        if BY_MODALITY.get(self.modality, "hu") != "hu" or self.has_offset:
            return "percentile"
        if self.modality == "CT" and not self.are_small_fractions and self.extremes != (0, 255):
            return "hu"
        least, greatest = self.extremes
        if least >= 0 and greatest <= 1:
            return "unit"
        if self._is_ct():
            return "hu"
        if not self.is_whole and self.fits("unit") and self.bulk[1] > 0.5:
            return "unit"
        if least >= 0 and greatest <= 255:
            return "percentile" if self.are_small_fractions else "as_is"
        overshoots = least < 0 and greatest <= (255 if self.is_whole else 300)
        return "as_is" if overshoots and self.fits("as_is") and self.bulk[1] > SMALL else "percentile"

    def fits(self, intensity: str) -> bool:
        """Whether the values lie in the range that `as_is` or `unit` expects."""
        top = RANGES[intensity][1]
        return self.bulk[0] >= -OVERSHOOT * top and self.bulk[1] <= (1 + OVERSHOOT) * top

    def _is_ct(self) -> bool:
        least, greatest = self.extremes
        if least >= 0 or greatest - least <= 100:
            return False
        low, high = self.bulk
        if low < -OVERSHOOT * high:  # Air or fat, unless these are z-scores with a stray voxel.
            return high - low > 10
        if high > BRIGHTEST_SOFT_TISSUE:
            return False
        # A cut-out of soft tissue has few negative values, but not MR's noise near zero.
        if high <= 10 or least < -0.2 * high:
            return high > 10
        tissue = self.sample[self.sample != 0]
        if not tissue.size or np.mean(abs(tissue) < OVERSHOOT * high) > 0.1:
            return False
        is_masked = tissue.size < 0.9 * self.sample.size and self.is_whole
        return low < 0 or (is_masked and least < -OVERSHOOT * high)


def percentile_range(voxels: np.ndarray) -> tuple[float, float]:
    """The 0.5th and 99.5th percentiles, widened to those of the other voxels where one value fills both."""
    low, high = np.percentile(voxels, PERCENTILES).tolist()
    if low == high and (others := voxels[voxels != low]).size:
        lower, higher = np.percentile(others, PERCENTILES).tolist()
        return min(low, lower), max(high, higher)
    return low, high


def thinned(voxels: np.ndarray, count: int) -> np.ndarray:
    """A view of about `count` voxels or fewer, evenly spread."""
    step = int(np.ceil((voxels.size / count) ** (1 / voxels.ndim)))
    return voxels[(slice(None, None, step),) * voxels.ndim]
