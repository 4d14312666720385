"""From a mask to its exact diameters, and to the points `(channels, count)` in mm that `FeretMLP` reads."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Randomizable, Transform
from scipy.spatial import ConvexHull, QhullError
from scipy.spatial.distance import cdist
from torch import Tensor

from afpe_monai.data.feret import corner_voxels, feret_diameters, hull_vertices
from afpe_monai.data.masks import separate_parts
from afpe_monai.data.transforms.base import (
    ImageTransform,
    Sample,
    name_of,
    regridded,
    warn,
    with_first_voxel_at,
)
from afpe_monai.data.transforms.loading import label_map_of
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)

RANGE_MARGIN = 1.25
RAS_TO_LPS = np.array([-1.0, -1.0, 1.0])


@dataclass
class SelectShaped(ImageTransform):
    """Keep one label of a label map, with the origin at the map's first voxel.

    Only the first two axes are cropped, so that dropping slices later still counts from the first slice.
    """

    def apply(self, image: MetaTensor, sample: Sample) -> MetaTensor:
        (x, y, z), foreground = label_map_of(image, sample).region(sample.get("mask_label"))
        # MedMNIST's masks are as published, and hundreds would warn.
        if not image.meta.get("in_memory") and (message := separate_parts(foreground, name_of(sample))):
            warn(sample, message)
        column = np.zeros((1, *foreground.shape[:2], image.shape[-1]), bool)
        column[0, :, :, z] = foreground
        moved = with_first_voxel_at(image, np.zeros(3))
        return regridded(moved, torch.from_numpy(column), [x.start, y.start], [1, 1])


class MeasureFeretd(Transform):
    """Set "label" to the exact minimum and maximum diameter of the mask in "image"."""

    def __call__(self, data: Sample) -> dict[str, Any]:
        mask, affine = _mask_and_affine(data["image"], data)
        return {**data, "label": torch.tensor(feret_diameters(mask, affine), dtype=torch.float32)}


@dataclass
class CheckShapeRanged(Transform):
    """Warn when the diameters under "label" lie far outside `known`, each one's range in training."""

    known: Sequence[Sequence[float]] | None

    def __call__(self, data: Sample) -> Sample:
        for which, exact, (low, high) in zip(
            ("minimum", "maximum"), data["label"], self.known or (), strict=False
        ):
            if not low / RANGE_MARGIN <= exact <= high * RANGE_MARGIN:
                logger.warning(
                    "%s is far outside the training range: its %s diameter is %.1f mm, against %.1f to %.1f. "
                    "Rely on `afpe-monai feret` instead.",
                    *(name_of(data), which, exact, low, high),
                )
                break
        return data


@dataclass
class VoxelPointsd(ImageTransform, Randomizable):
    """The paper's input: up to `count` voxels of the mask, with thick slices resized back to cubes.

    Args:
        count: How many points to draw, without replacement.
        random: Draw other points each time, as for training. Otherwise a mask always gives the same ones.
    """

    count: int
    random: bool = False

    def apply(self, image: MetaTensor, sample: Sample) -> Tensor:
        mask, affine = _mask_and_affine(image, sample)
        voxels = np.flatnonzero(mask)
        spacing = np.linalg.norm(affine[:3, :3], axis=0)
        cubes = np.round(spacing / spacing.min()).astype(int)
        total = len(voxels) * cubes.prod()
        generator = np.random.default_rng(self.R.randint(2**31) if self.random else 0)
        drawn = generator.choice(total, min(self.count, total), replace=False)
        voxel, *within = np.unravel_index(drawn, (len(voxels), *cubes))
        indices = (
            np.unravel_index(voxels[voxel], mask.shape) + (np.stack(within) + 0.5) / cubes[:, None] - 0.5
        )
        return _as_input((RAS_TO_LPS[:, None] * (affine[:3, :3] @ indices + affine[:3, 3:])).T)


@dataclass
class HullPointsd(ImageTransform):
    """The vertices of the mask's hull, centred, and rotated to lie narrowest along x and longest along z.

    A maximum over points cannot search for the narrowest direction, so the network has to be given it. A
    fourth channel holds the unseen depth on either side of a slice: half its spacing less the finest one.

    Args:
        reach: The part of the gap between thick slices by which each slice is taken to extend either way.
    """

    reach: float

    def apply(self, image: MetaTensor, sample: Sample) -> Tensor:
        mask, affine = _mask_and_affine(image, sample)
        spacing = np.linalg.norm(affine[:3, :3], axis=0)
        thickest = spacing.argmax()
        unseen = spacing[thickest] - spacing.min()
        extension = np.eye(3)[thickest] * self.reach * unseen / spacing[thickest]
        voxels = corner_voxels(mask)
        points = hull_vertices(np.concatenate([voxels - extension, voxels + extension])) @ affine[:3, :3].T
        points -= points.mean(axis=0)
        points = points @ _caliper_axes(points)
        points *= np.where((points**3).sum(axis=0) < 0, -1, 1)
        return _as_input(np.column_stack([points, np.full(len(points), unseen / 2)]))


class RandMirrorPointsd(ImageTransform, Randomizable):
    """Mirror centred points along random axes, which changes no diameter."""

    def apply(self, image: Tensor, sample: Sample) -> Tensor:
        return torch.cat([image[:3] * torch.from_numpy(self.R.choice([-1, 1], (3, 1))), image[3:]])


def _caliper_axes(points: np.ndarray) -> np.ndarray:
    """Orthonormal columns: the normal of the hull's narrowest face first, and its longest chord last."""
    try:
        normals = ConvexHull(points).equations[:, :3]
    except QhullError:  # a flat shape
        return np.linalg.eigh(points.T @ points)[1]
    narrow = normals[np.ptp(points @ normals.T, axis=0).argmin()]
    start, end = points[[*divmod(cdist(points, points).argmax(), len(points))]]
    across = np.cross(narrow, end - start)
    across /= np.linalg.norm(across)
    return np.column_stack([narrow, across, np.cross(narrow, across)])


def _mask_and_affine(image: MetaTensor, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    mask = image.as_tensor()[0].numpy()
    if not mask.any():
        raise InputError(f"{name_of(sample)} lies wholly in the dropped slices. Lower anisotropy.")
    return mask, image.affine.numpy()


def _as_input(points: np.ndarray) -> Tensor:
    return torch.from_numpy(points.T).float()
