"""From a ventricle's outline in each frame to its volume, its beats and their ejection fractions."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import ndimage, signal

SHORTEST_BEAT = 0.27  # seconds, or 220 beats a minute
SMOOTHING = 0.015  # seconds
# Of the curve's range: how far the volume must fall and rise again around an end-systole.
LEAST_SWING = 0.4
# Of the greatest volume. A smaller change is within the wobble of the outlines.
LEAST_RANGE = 0.06
# Of a stroke volume: a smaller difference says nothing about whether the ventricle is full.
MARGIN = 0.12


class Beat(NamedTuple):
    """The frames of end-diastole and end-systole, and the volumes there."""

    diastole: int
    systole: int
    full: float
    emptied: float

    @property
    def ef(self) -> float:
        return ejection_fraction(self.full, self.emptied)


def ejection_fraction(full: float, emptied: float) -> float:
    """In per cent. NaN if either volume is missing, since no ventricle empties wholly."""
    return 100 * (1 - emptied / full) if full > 0 and emptied > 0 else math.nan


def area_length_volume(cavity: np.ndarray, spacing: Sequence[float]) -> float:
    """8 A² / (3 π L), that of an ellipsoid with this long-axis section. L lies along the principal axis."""
    points = np.argwhere(cavity) * spacing
    if len(points) < 3:
        return 0.0
    long_axis = np.linalg.eigh(np.cov(points.T)).eigenvectors[:, -1]
    length = np.ptp(points @ long_axis) + np.linalg.norm(long_axis * spacing) / 2
    return float(8 * (len(points) * math.prod(spacing)) ** 2 / (3 * math.pi * length))


def smooth_curve(seconds: np.ndarray, volumes: np.ndarray) -> np.ndarray:
    """Without single wrong frames. Below 20 frames a second, a single frame may be a whole end-systole."""
    step = float(np.median(np.diff(seconds)))
    curve = ndimage.median_filter(volumes, 3 if step < 0.05 else 1, mode="nearest")
    return ndimage.gaussian_filter1d(curve, SMOOTHING / step, mode="nearest")


def find_beats(seconds: np.ndarray, curve: np.ndarray) -> list[Beat]:
    """Each fall from a full ventricle to an end-systole, after which it is seen to fill again."""
    low, high = np.percentile(curve, [2, 98])
    if high - low <= LEAST_RANGE * high:
        return []
    apart = max(SHORTEST_BEAT / np.median(np.diff(seconds)), 1)
    systoles, _ = signal.find_peaks(-curve, prominence=LEAST_SWING * (high - low), distance=apart)
    beats = []
    for start, systole in pairwise([0, *systoles.tolist()]):
        diastole = start + int(curve[start:systole].argmax())
        beats.append(Beat(diastole, systole, float(curve[diastole]), float(curve[systole])))
    whole = beats if not beats or _starts_full(beats, seconds, curve) else beats[1:]
    return whole or _from_ejection_to_ejection(curve, LEAST_SWING * (high - low))


def _from_ejection_to_ejection(curve: np.ndarray, swing: float) -> list[Beat]:
    """One whole cycle that starts and ends during ejection has its end-systole before its end-diastole."""
    diastoles, _ = signal.find_peaks(curve, prominence=swing)
    if len(diastoles) != 1:
        return []
    diastole, systole = int(diastoles[0]), int(curve[: diastoles[0]].argmin())
    margin = MARGIN * (curve[diastole] - curve[systole])
    is_whole = curve[0] > curve[systole] + margin and curve[-1] <= curve[0]
    return [Beat(diastole, systole, float(curve[diastole]), float(curve[systole]))] * bool(is_whole)


def _starts_full(beats: Sequence[Beat], seconds: np.ndarray, curve: np.ndarray) -> bool:
    """A video may start during ejection, or, if an ECG triggered it, exactly at end-diastole."""
    first = beats[0]
    margin = MARGIN * (first.full - first.emptied)
    if curve[: first.diastole + 1].min() < first.full - margin:
        return True
    refilled = beats[1].full if len(beats) > 1 else curve[first.systole :].max()
    ejecting, filling = seconds[first.systole] - seconds[0], seconds[-1] - seconds[first.systole]
    return bool(refilled <= first.full + margin and filling > 1.2 * ejecting)
