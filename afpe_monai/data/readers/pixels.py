"""What the readers share once a file is decoded: grey values, and the tensor that they return."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from afpe_monai.errors import InputError

_LUMA_PER_MILLE = np.array([299.0, 587.0, 114.0])  # ITU-R BT.601; whole numbers keep grey pixels exact.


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
    values = values.astype(np.float64)
    low, high = values.min(), values.max()
    # Editors widen 8 bits to 16 by repeating the byte. Undoing that gives back the very same image.
    if low >= 0 and high < 2**16 and not (values % 257).any():
        return values / 257
    return (values - low) / (high - low or 1) * 255


def as_image(values: np.ndarray, affine: np.ndarray, name: Path | str, **meta: Any) -> MetaTensor:
    """Wrap `values`, which nobody else may hold, as one channel."""
    return MetaTensor(
        torch.from_numpy(np.ascontiguousarray(values)[None]),
        meta={
            "affine": torch.from_numpy(affine.astype(np.float64)),
            "filename_or_obj": str(name),
            "original_channel_dim": 0,
            **meta,
        },
    )
