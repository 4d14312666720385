"""From a volume's values to the grey values 0–255."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from monai.data import MetaTensor

from afpe_monai.data.transforms.base import (
    ImageTransform,
    Sample,
    name_of,
    once,
    scan_name_of,
    warn,
    with_pixels,
)
from afpe_monai.data.values import (
    BRIGHTEST_SOFT_TISSUE,
    BY_MODALITY,
    RANGES,
    Values,
    percentile_range,
    thinned,
)
from afpe_monai.errors import InputError, unknown_name

logger = logging.getLogger(__name__)

MEANINGS = {
    "hu": "CT in Hounsfield units",
    "percentile": "values without a fixed unit",
    "as_is": "values of 0–255",
    "unit": "values of 0–1",
}
INTENSITIES = (*MEANINGS, "by_file")
FEWEST_GREYS = 8
MOST_BLACK = 0.99
MOST_WHITE = 2 / 3
JUDGED_VOXELS = 2**18


@dataclass(frozen=True)
class Scaling:
    """How one channel was scaled, and the setting to try if that hides it."""

    intensity: str
    low: float
    high: float
    mend: str


@dataclass
class WindowVolumed(ImageTransform):
    """Bring each channel of a volume to 0–255.

    Args:
        window: The Hounsfield units that become black and white.
        intensity: For all channels or for each: `hu` (the window), `percentile` (the scan's own 0.5th to
            99.5th), `as_is` (0–255 already), `unit` (0–1), or `by_file`, which guesses for each file.
    """

    window: Sequence[float]
    intensity: str | Sequence[str] = "by_file"

    def __post_init__(self) -> None:
        for intensity in self.intensity if isinstance(self.intensity, list | tuple) else [self.intensity]:
            if intensity not in INTENSITIES:
                raise unknown_name("intensity", intensity, INTENSITIES)
        if np.shape(self.window) != (2,) or not self.window[0] < self.window[1]:
            raise InputError(f"window needs a lower and a higher value, as in -160,240; got {self.window}.")

    def apply(self, image: MetaTensor, sample: Sample) -> MetaTensor:
        scaled = once(sample, repr(self), lambda: self._scale(image, sample), of=image)
        if sample.get("mask") is None or image.meta.get("cut_out"):  # Otherwise the crop is judged.
            warn_if_blank(scaled, sample)
        return scaled

    def _scale(self, image: MetaTensor, sample: Sample) -> MetaTensor:
        channels, name = channels_of(image), scan_name_of(sample)
        if all(values.extremes[0] == values.extremes[1] for values in channels):
            raise InputError(f"{name} is blank: every voxel is {channels[0].extremes[0]:g}. Export it again.")
        stated = [self.intensity] * len(channels) if isinstance(self.intensity, str) else self.intensity
        if len(stated) != len(channels):
            raise InputError(
                f"{name} has {len(channels)} channel(s), but intensity lists {len(stated)}. "
                "Give one value, or one for each channel."
            )
        pixels, scalings = image.as_tensor().to(torch.float32, copy=True), []
        for index, (values, intensity) in enumerate(zip(channels, stated, strict=True)):
            channel = _channel_name(name, index, len(channels))
            if intensity == "by_file":
                intensity = values.guess()
                if not image.meta.get("in_memory"):
                    _report_guess(channel, values, intensity, sample)
            elif self._contradicts(values, intensity):
                warn(
                    sample,
                    f"{channel} has {_describe(values)}, but intensity {intensity} expects "
                    f"{MEANINGS[intensity]}. {self._mend(values, intensity)}",
                )
            low, high = self._range(values, intensity)
            pixels[index].sub_(low).mul_(255 / max(high - low, 1e-12)).clamp_(0, 255)
            scalings.append(Scaling(intensity, low, high, self._mend(values, intensity)))
        return with_pixels(image, pixels, scalings=scalings, before_placing={})

    def _range(self, values: Values, intensity: str) -> Sequence[float]:
        if intensity == "percentile":
            return percentile_range(values.voxels)
        return self.window if intensity == "hu" else RANGES[intensity]

    def _contradicts(self, values: Values, intensity: str) -> bool:
        if intensity in RANGES:
            is_too_dark = intensity == "as_is" and values.are_small_fractions
            return not values.fits(intensity) or is_too_dark or values.modality == "CT"
        if intensity != "hu":
            return False
        if values.modality in BY_MODALITY:
            return values.modality != "CT"
        if self.window[0] > 0 or values.guess() == "hu":  # Such a window is meant for shifted values.
            return False
        least, greatest = values.extremes
        return values.bulk[1] > BRIGHTEST_SOFT_TISSUE or (least == 0 and 250 <= greatest <= 255)

    def _mend(self, values: Values, intensity: str) -> str:
        guess = values.guess()
        may_be_ct = BY_MODALITY.get(values.modality, "hu") == "hu"
        if intensity == "hu" and may_be_ct and self.window[0] < 0 and values.has_offset:
            low, high = (edge + 1024 for edge in self.window)
            return (
                f"If it is CT with 1024 added, give --intensity hu --window {low:g},{high:g}; "
                "otherwise --intensity percentile."
            )
        if guess != intensity:
            return f"Try --intensity {guess}."
        other = "" if intensity == "percentile" else ", or --intensity percentile"
        return f"Try --intensity hu with a --window LOW,HIGH that holds its values{other}."


def channels_of(image: MetaTensor) -> list[Values]:
    """Each channel's values as its file holds them, without what placing it on another grid filled in."""
    pixels, own = image.as_tensor().numpy(), image.meta.get("before_placing", {})
    modalities = image.meta.get("modalities") or [image.meta.get("modality", "")] * len(pixels)
    return [Values(own.get(index, pixels[index]), modality) for index, modality in enumerate(modalities)]


def warn_if_blank(image: MetaTensor, sample: Sample) -> None:
    """Name each channel in which `WindowVolumed` left little to see."""
    scalings = image.meta.get("scalings", ())
    for index, (grey, scaling) in enumerate(zip(image.as_tensor().numpy(), scalings, strict=False)):
        if flaw := _flaw(grey, scaling):
            warn(
                sample,
                f"Scaling left {_channel_name(name_of(sample), index, len(scalings))} {flaw} (intensity "
                f"{scaling.intensity}, from {scaling.low:.4g} to {scaling.high:.4g}). {scaling.mend}",
            )


def _flaw(grey: np.ndarray, scaling: Scaling) -> str | None:
    some = thinned(grey, JUDGED_VOXELS)
    if np.ptp(some) < FEWEST_GREYS and np.ptp(grey) < FEWEST_GREYS:
        return "blank"
    if scaling.intensity in RANGES:  # Black and white are then the file's own.
        return None
    if (white := np.mean(some == 255)) > MOST_WHITE:
        return f"{'blank' if white > MOST_BLACK else 'saturated'}, {white:.0%} white"
    black = np.mean(some == 0)
    return f"blank, {black:.0%} black" if black > MOST_BLACK and scaling.intensity == "hu" else None


def _report_guess(name: str, values: Values, intensity: str, sample: Sample) -> None:
    message = f"{name} has {_describe(values)}, so it is scaled as {MEANINGS[intensity]} ({intensity})."
    if intensity == "percentile":  # Weights that guess were trained on a fixed scale.
        warn(sample, f"{message} If that is wrong, give --intensity.")
    else:
        logger.info("%s", message)


def _describe(values: Values) -> str:
    if values.modality in BY_MODALITY:
        return f"the modality {values.modality}"
    return "values from {:.4g} to {:.4g}".format(*values.extremes)


def _channel_name(name: str, index: int, count: int) -> str:
    return f"{name} (channel {index + 1})" if count > 1 else name
