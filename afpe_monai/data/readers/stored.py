"""A volume as its file stores it: what every format's reader hands to `volume`."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

logger = logging.getLogger(__name__)

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


@dataclass(frozen=True)
class StoredVolume:
    """`channels` is (channels, i, j, k) in stored order, and `affine` maps (i, j, k) to RAS millimetres.

    `label_names` is `None` unless the file is a segmentation by its format. Its channels are then layers.
    """

    channels: np.ndarray
    affine: np.ndarray
    has_spacing: bool
    modality: str = ""
    label_names: dict[int, str] | None = None
    from_array: bool = False
    acquisitions: int = 1


def is_identity(affine: np.ndarray) -> bool:
    """Whether it is a writer's placeholder. Flips do not count, since LPS and RAS differ by two."""
    return np.allclose(np.abs(affine), np.eye(4), rtol=0, atol=1e-6)


def warn_of_assumed_axes(path: Path, axes: str = "left, back, head (LPS)") -> None:
    logger.warning("%s: it states no orientation, so its axes are taken as %s.", path, axes)
