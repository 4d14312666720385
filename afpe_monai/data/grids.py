"""How the voxels of two files lie to each other."""

import itertools
from typing import NamedTuple

import numpy as np
from monai.data import MetaTensor
from nibabel.affines import apply_affine, voxel_sizes

from afpe_monai.data.readers.guards import format_shape
from afpe_monai.errors import InputError

SAME_PLACE = 0.1  # Voxels. Headers are rounded.
LATTICE = (np.arange(24) + 0.5) / 24
MOST_TILT = np.radians(35)


class Grid(NamedTuple):
    """`is_placed` says that the affine comes from the file, and is not made up from a spacing.

    `stored_axes` says how the file's own axes lie to those of the grid.
    """

    name: str
    shape: tuple[int, ...]
    affine: np.ndarray
    is_placed: bool
    stored_axes: np.ndarray

    @classmethod
    def of(cls, image: MetaTensor, name: str) -> "Grid":
        is_placed = image.meta.get("has_spacing", True) and not image.meta.get("spacing_was_given")
        axes = source_indices(image)[:3, :3].round() if "original_affine" in image.meta else np.eye(3)
        return cls(name, tuple(image.shape[1:]), image.affine.numpy(), bool(is_placed), axes)

    def indices_in(self, other: "Grid") -> np.ndarray:
        """The matrix that takes an index of this grid to the same place in `other`."""
        return np.linalg.inv(other.affine) @ self.affine

    def share_in(self, other: "Grid") -> float:
        """The part of this grid's field of view that lies in that of `other`."""
        points = np.stack(np.meshgrid(LATTICE, LATTICE, LATTICE), axis=-1) * self.shape - 0.5
        return float(inside(apply_affine(self.indices_in(other), points), other.shape).mean())

    def corner_distances(self, other: "Grid") -> np.ndarray:
        """How many voxels each corner lies from the same index of `other`."""
        points = corners([(0, count - 1) for count in self.shape])
        return np.abs(apply_affine(self.indices_in(other), points) - points).max(axis=1)


def source_indices(image: MetaTensor) -> np.ndarray:
    """The 4 × 4 matrix that takes a voxel's index to its index in the array that the file stores.

    That array has the shape `meta["spatial_shape"]`. A 2D image's third index is 0.
    """
    return np.linalg.inv(np.asarray(image.meta["original_affine"])) @ image.affine.numpy()


def same_voxels(scan: Grid, other: Grid) -> bool:
    """Whether `other` goes with `scan` voxel for voxel. If not, its affine can place it."""
    if unplaced := [grid.name for grid in (other, scan) if not grid.is_placed]:
        if scan.shape != other.shape:
            raise InputError(
                f"{other.name} ({format_shape(other.shape)}) is not on the grid of {scan.name} "
                f"({format_shape(scan.shape)}), and {unplaced[0]} states no geometry to place it by. "
                "Save both on one grid, or both as NIfTI."
            )
        if not np.array_equal(scan.stored_axes, other.stored_axes):
            raise InputError(
                f"{other.name} and {scan.name} are stored in different axis orders, and {unplaced[0]} states "
                "no geometry to match them by. Save both as NIfTI, with one header."
            )
        return True
    return scan.shape == other.shape and (
        scan.corner_distances(other).max() < SAME_PLACE or _lost_tilt(scan, other) or _lost_tilt(other, scan)
    )


def is_crop_or_resampling(first: Grid, second: Grid) -> bool:
    """Whether one grid holds the other's very voxels, or both span one field of view, axis by axis."""
    matrix = first.indices_in(second)
    steps, start = matrix.diagonal()[:3], matrix[:3, 3]
    if np.abs((matrix[:3, :3] - np.diag(steps)) * first.shape).max() > SAME_PLACE:
        return False
    # How far the faces of `first` lie inside those of `second`, in the latter's voxels.
    insets = np.array(
        [start - steps / 2 + 0.5, second.shape - (start + steps * first.shape - steps / 2 + 0.5)]
    )
    drift = np.abs(steps - 1) * np.subtract(first.shape, 1)
    is_cropped = np.maximum(drift, np.abs(start - start.round())) < SAME_PLACE
    is_resampled = (drift >= SAME_PLACE) & (np.abs(insets) <= np.maximum(steps, 1) + SAME_PLACE).all(axis=0)
    cuts = insets[:, is_cropped & (np.array(first.shape) > 1)].round()
    return bool((is_cropped | is_resampled).all() and ((cuts >= 0).all() or (cuts <= 0).all()))


def inside(indices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.logical_and.reduce((indices >= -0.5) & (indices < np.subtract(shape, 0.5)), axis=-1)


def corners(ranges: list[tuple[float, float]]) -> np.ndarray:
    return np.array(list(itertools.product(*ranges)))


def _lost_tilt(tilted: Grid, square: Grid) -> bool:
    """Whether `square` is what ITK, which holds no shear, makes of a scan with a tilted gantry."""
    sizes = [voxel_sizes(grid.affine) for grid in (tilted, square)]
    sheared, upright = tilted.affine[:3, :3] / sizes[0], square.affine[:3, :3] / sizes[1]
    return bool(
        not np.allclose(sheared.T @ sheared, np.eye(3), atol=1e-3)
        and np.allclose(upright.T @ upright, np.eye(3), atol=1e-3)
        and (sheared * upright).sum(axis=0).min() > np.cos(MOST_TILT)
        # The distance between slices is measured either along the table or along their normal.
        and np.isclose(np.prod(sizes[1] / sizes[0]), [1, abs(np.linalg.det(sheared))], rtol=0.01).any()
        and tilted.corner_distances(square).min() < SAME_PLACE
    )
