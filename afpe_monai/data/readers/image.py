"""The tensor that every reader returns."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from afpe_monai.data.readers.grid import SourceGrid


def as_image(
    channels: np.ndarray, affine: np.ndarray, name: Path | str, source: SourceGrid, **meta: Any
) -> MetaTensor:
    """Wrap `channels`, which nobody else may hold."""
    return MetaTensor(
        torch.from_numpy(np.ascontiguousarray(channels)),
        meta={
            "affine": torch.from_numpy(affine.astype(np.float64)),
            "original_affine": torch.from_numpy(affine @ np.linalg.inv(source.to_stored)),
            "spatial_shape": tuple(map(int, source.shape)),
            "filename_or_obj": str(name),
            "original_channel_dim": 0,
            **meta,
        },
    )
