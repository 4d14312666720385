"""Where the patches of a grid lie. Every result ends in one column per axis."""

import torch
from torch import Tensor


def grid_indices(grid_size: list[int], device: torch.device | None = None) -> Tensor:
    """The index of each cell, `(cells, axes)`, with the last axis running fastest."""
    ranges = [torch.arange(count, device=device) for count in grid_size]
    return torch.stack(torch.meshgrid(ranges, indexing="ij"), dim=-1).flatten(0, -2)


def normalized_coordinates(indices: Tensor, grid_size: Tensor) -> Tensor:
    """The paper's units: 0 to 1 along each axis, both ends included."""
    return indices / (grid_size - 1).clamp(min=1)


def physical_coordinates(indices: Tensor, patch_size: Tensor, spacing: Tensor, origin: Tensor) -> Tensor:
    """The centre of each patch in the units of `spacing`, given the centre of the first voxel."""
    return origin + (indices * patch_size + (patch_size - 1) / 2) * spacing


def centred_origin(size: Tensor, spacing: Tensor) -> Tensor:
    """Where the first voxel lies when the middle of the image is at zero."""
    return -(size - 1) / 2 * spacing
