"""From decoded pixels to grey values."""

import numpy as np

from afpe_monai.errors import InputError

_LUMA_PER_MILLE = np.array([299.0, 587.0, 114.0])  # ITU-R BT.601; whole numbers keep grey pixels exact.
_FEWEST_LEVELS = 16
_OUTLIER_REACH = 3  # Tukey's far fence, in interquartile ranges.


def luma(colours: np.ndarray) -> np.ndarray:
    """The brightness of RGB or RGBA pixels, with the channels last."""
    return colours[..., :3] @ _LUMA_PER_MILLE / 1000


def check_finite(values: np.ndarray) -> None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        count = np.count_nonzero(~np.isfinite(values))
        raise InputError(
            f"NaN or infinity in {count:,} of {values.size:,} values. Replace them with numbers."
        )


def stretch(values: np.ndarray) -> np.ndarray:
    """Map an image of more than 8 bits to 0..255 by the range that it uses."""
    check_finite(values)
    levels = np.unique(values).astype(np.float64)
    values = values.astype(np.float64)
    # Editors widen 8 bits to 16 by repeating the byte. Undoing that gives back the very same image.
    if levels[0] >= 0 and levels[-1] < 2**16 and not (levels % 257).any():
        return values / 257
    low, high = _without_outliers(levels)[[0, -1]]
    return np.clip((values - low) / (high - low or 1) * 255, 0, 255)


def _without_outliers(levels: np.ndarray) -> np.ndarray:
    """Leave out a burnt-in marker or border. It takes up few of the levels, however many pixels it has."""
    if len(levels) < _FEWEST_LEVELS:
        return levels
    lower, upper = np.percentile(levels, [25, 75])
    reach = _OUTLIER_REACH * (upper - lower)
    gaps = np.flatnonzero(np.diff(levels) > upper - lower)
    # Only beyond a gap, so that the long tail of an image is kept.
    start = max((gap + 1 for gap in gaps if levels[gap] < lower - reach), default=0)
    stop = min((gap + 1 for gap in gaps if levels[gap + 1] > upper + reach), default=len(levels))
    return levels[start:stop] if stop - start >= len(levels) / 2 else levels


def to_grey_levels(values: np.ndarray) -> np.ndarray:
    """Whole numbers in 0..255 stay as they are, in any type. Other values are stretched."""
    fits = values.min() >= 0 and values.max() <= 255 and (values.dtype.kind != "f" or not (values % 1).any())
    return values if fits else stretch(values)
