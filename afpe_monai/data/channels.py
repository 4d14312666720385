"""Joining the images of one case as channels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from scipy import ndimage
from torch import Tensor

from afpe_monai.data.grids import Grid, same_voxels
from afpe_monai.data.readers.guards import format_shape
from afpe_monai.errors import InputError

LEAST_OVERLAP = 0.1  # Of the smaller field of view.


def join_volumes(images: Sequence[MetaTensor], names: Sequence[str]) -> tuple[Tensor, dict[str, Any]]:
    """All channels on the grid of the first image, and the metadata that scaling needs of each."""
    target, *_ = grids = [Grid.of(image, name) for image, name in zip(images, names, strict=True)]
    channels: list[np.ndarray] = []
    modalities, before_placing = [], {}
    for image, grid in zip(images, grids, strict=True):
        is_in_place = same_voxels(target, grid)
        if not is_in_place and (share := max(target.share_in(grid), grid.share_in(target))) < LEAST_OVERLAP:
            raise InputError(
                f"{grid.name} barely overlaps {target.name} ({share:.0%}). "
                "Check that both are of one study, or register them."
            )
        for values in image.as_tensor().numpy():
            if not is_in_place:
                before_placing[len(channels)] = values
            channels.append(values if is_in_place else _resample(values, grid, target))
            modalities.append(image.meta.get("modality", ""))
    return torch.from_numpy(np.stack(channels)), {"modalities": modalities, "before_placing": before_placing}


def join_pictures(images: Sequence[MetaTensor], names: Sequence[str]) -> tuple[Tensor, dict[str, Any]]:
    """Radiographs and videos do not say where they lie, so only equal ones can be stacked."""
    first = images[0]
    for image, name in zip(images, names, strict=True):
        if image.shape[1:] != first.shape[1:]:
            size, usual = format_shape(image.shape[1:]), format_shape(first.shape[1:])
            raise InputError(f"{name} is {size}, but {names[0]} is {usual}. Give a case's channels one size.")
        if "timestamps" in first.meta:
            durations = [video.meta["timestamps"][-1] for video in (image, first)]
            if not np.isclose(durations[0], durations[1], rtol=0.02):
                raise InputError(
                    f"{name} lasts {durations[0]:.3g} s, but {names[0]} lasts {durations[1]:.3g} s. "
                    "Give a case's channels one frame rate."
                )
    return torch.cat([image.as_tensor() for image in images]), {}


def _resample(values: np.ndarray, grid: Grid, target: Grid) -> np.ndarray:
    """Linear within the field of view, to its voxels' outer faces, and the least value outside it."""
    options = {"matrix": target.indices_in(grid), "output_shape": target.shape}
    seen = ndimage.affine_transform(np.ones(grid.shape, bool), order=0, mode="grid-constant", **options)
    return np.where(seen, ndimage.affine_transform(values, order=1, mode="nearest", **options), values.min())
