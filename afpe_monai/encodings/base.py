"""The interface that all encodings share."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from afpe_monai.encodings.coordinates import grid_indices, normalized_coordinates
from afpe_monai.errors import InputError

MAX_AXES = 4


class PositionEncoding(nn.Module):
    """Maps coordinates `(..., axes)` to features `(..., dim)`.

    Args:
        dim: Number of features.
        axes: Number of coordinates, 1 to 4.
        reads_indices: Whether the encoding expects a grid's integer indices, not its 0–1 positions.
    """

    def __init__(self, dim: int, axes: int, *, reads_indices: bool = False) -> None:
        super().__init__()
        if not 1 <= axes <= MAX_AXES:
            raise InputError(f"An encoding has 1 to {MAX_AXES} axes, not {axes}.")
        if dim < 1:
            raise InputError(f"An encoding needs at least one feature, not {dim}.")
        self.dim = dim
        self.axes = axes
        self.reads_indices = reads_indices

    @classmethod
    def from_settings(cls, dim: int, axes: int, *, scales: Any, seed: int) -> Self:
        """How a network builds an encoding from outside the package. `scales` are numbers, or `None`."""
        if scales is not None:
            raise InputError(f"The encoding {cls.__name__} has no scales. Leave them out.")
        return cls(dim, axes)

    def forward(self, coordinates: Tensor) -> Tensor:
        if coordinates.shape[-1] != self.axes:
            raise InputError(f"Expected {self.axes} coordinates per point, got {coordinates.shape[-1]}.")
        return self.encode(coordinates if coordinates.dtype == torch.float64 else coordinates.float())

    def encode(self, coordinates: Tensor) -> Tensor:
        raise NotImplementedError

    def on_grid(self, grid_size: Sequence[int]) -> Tensor:
        """The features `(*grid_size, dim)` of a patch grid, in the paper's units for this encoding."""
        device = next((tensor.device for tensor in self.state_dict().values()), None)
        coordinates = grid_indices(list(grid_size), device)
        if not self.reads_indices:
            coordinates = normalized_coordinates(coordinates, torch.tensor(grid_size, device=device))
        return self(coordinates).reshape(*grid_size, self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, axes={self.axes}"


class NoEncoding(PositionEncoding):
    """The paper's "None": zeros, so that a network cannot tell positions apart."""

    def encode(self, coordinates: Tensor) -> Tensor:
        return torch.zeros_like(coordinates[..., :1]).repeat_interleave(self.dim, dim=-1)


def seeded_normal(shape: Sequence[int], seed: int) -> Tensor:
    """Standard normal values that neither depend on nor disturb the global random state."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))
