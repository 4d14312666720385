"""A spacing that the user gives, for a file that states none."""

from collections.abc import Sequence

import numpy as np

from afpe_monai.data.scan import spacing_steps
from afpe_monai.errors import InputError


def with_spacing(
    affine: np.ndarray, axes: list[int], spacing: float | Sequence[float] | None, name: str
) -> np.ndarray:
    """`affine` with steps of `spacing` along its spatial `axes`."""
    if spacing is None:
        raise InputError(f"{name} states no spacing. Give it in mm, as in --spacing 0.7.")
    scaled, steps = affine.copy(), affine[:-1, axes]
    scaled[:-1, axes] = steps / np.linalg.norm(steps, axis=0) * spacing_steps(spacing, len(axes), name)
    return scaled
