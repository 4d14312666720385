"""Phantom volumes and masks, held in memory."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.sources.medmnist import EXTENT_MM
from afpe_monai.tasks import Multiclass, Task

# Eleven sites in the axial plane, from −1 to 1: rows of four, three and four.
SITES = [(x, y) for y in (-0.6, 0.6) for x in (-0.72, -0.24, 0.24, 0.72)] + [(-0.55, 0), (0, 0), (0.55, 0)]


def site_phantoms(count: int, seed: int, size: int = 28) -> Cohort:
    """Noisy volumes with one bright rod. All rods look alike, so only its position tells the class."""
    random = np.random.default_rng(seed)
    grid = _grid(size)
    cases = []
    for row in range(count):
        site = row % len(SITES)
        centre = np.array([*SITES[site], 0]) + random.uniform(-0.08, 0.08, 3)
        radii = np.array([0.2, 0.2, 0.8]) * random.uniform(0.8, 1.2, 3)
        inside = np.square((grid - centre) / radii).sum(axis=-1) < 1
        volume = random.normal(70, 15, inside.shape) + random.uniform(100, 160) * inside
        target = tuple(float(site == other) for other in range(len(SITES)))
        cases.append(
            Case(volume.clip(0, 255).astype(np.uint8), target, id=str(row), spacing=(EXTENT_MM / size,) * 3)
        )
    return _cohort(Multiclass(tuple(f"site-{site + 1}" for site in range(len(SITES)))), cases)


def shape_phantoms(count: int, seed: int, task: Task, size: int = 48) -> Cohort:
    """Masks of ellipsoids of random size, place and direction."""
    random = np.random.default_rng(seed)
    grid = _grid(size)
    cases = []
    for row in range(count):
        turned = (grid - random.uniform(-0.1, 0.1, 3)) @ Rotation.from_quat(random.normal(size=4)).as_matrix()
        inside = np.square(turned / random.uniform(0.15, 0.85, 3)).sum(axis=-1) < 1
        cases.append(Case(inside.astype(np.uint8), id=str(row), spacing=(EXTENT_MM / size,) * 3))
    return _cohort(task, cases)


def _grid(size: int) -> np.ndarray:
    return np.stack(np.meshgrid(*[np.linspace(-1, 1, size)] * 3, indexing="ij"), axis=-1)


def _cohort(task: Task, cases: Sequence[Case]) -> Cohort:
    val, test = round(0.7 * len(cases)), round(0.85 * len(cases))
    splits = {"train": list(cases[:val]), "val": list(cases[val:test]), "test": list(cases[test:])}
    return Cohort("phantoms", task, splits)
