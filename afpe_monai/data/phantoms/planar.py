"""What the chest and echo phantoms share."""

import numpy as np

from afpe_monai.data.sources.splitting import SHARES
from afpe_monai.errors import InputError


def split_names(count: int) -> list[str]:
    """The split of each of `count` independent phantoms."""
    if count < len(SHARES):
        raise InputError(f"{count} phantoms cannot fill train, val and test. Ask for {len(SHARES)} or more.")
    val, test = (max(1, round(count * SHARES[split])) for split in ("val", "test"))
    return ["train"] * (count - val - test) + ["val"] * val + ["test"] * test


def ellipse(
    x: np.ndarray, y: np.ndarray, half_width: float | np.ndarray, half_height: float | np.ndarray, edge: float
) -> np.ndarray:
    """1 inside an ellipse around x = y = 0 and 0 outside, passing 0.5 on its outline over about `edge`."""
    radius = np.sqrt((x / half_width) ** 2 + (y / half_height) ** 2)
    return np.clip((1 - radius) * (half_width / edge) + 0.5, 0, 1)
