"""A trained table of positions."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from afpe_monai.encodings.base import PositionEncoding, seeded_normal
from afpe_monai.errors import InputError

INITIAL_STD = 0.02


class LearnableEncoding(PositionEncoding):
    """One trained vector for each node of a grid that spans 0–1 on every axis.

    On its own grid this is the paper's "Learnable". Between nodes it interpolates linearly, which lets it
    serve other grids and point sets; outside 0–1 it holds the edge's value.
    """

    last_node: Tensor
    strides: Tensor
    corners: Tensor

    def __init__(self, dim: int, grid_size: Sequence[int], *, seed: int = 0) -> None:
        super().__init__(dim, len(grid_size))
        if min(grid_size) < 1:
            raise InputError(f"The grid needs at least one node on each axis; got {list(grid_size)}.")
        self.table = nn.Parameter(INITIAL_STD * seeded_normal((*grid_size, dim), seed))
        strides = [math.prod(grid_size[axis + 1 :]) for axis in range(self.axes)]
        corners = list(itertools.product((0, 1), repeat=self.axes))
        self.register_buffer("last_node", torch.tensor(grid_size) - 1, persistent=False)
        self.register_buffer("strides", torch.tensor(strides), persistent=False)
        self.register_buffer("corners", torch.tensor(corners), persistent=False)

    def encode(self, coordinates: Tensor) -> Tensor:
        position = coordinates.clamp(0, 1).reshape(-1, 1, self.axes) * self.last_node
        below = position.floor()
        weights = (1 - (position - below - self.corners).abs()).prod(dim=-1)
        rows = (torch.minimum(below.long() + self.corners, self.last_node) * self.strides).sum(dim=-1)
        table = self.table.flatten(0, -2).to(weights.dtype)
        features = functional.embedding_bag(rows, table, mode="sum", per_sample_weights=weights)
        return features.reshape(list(coordinates.shape[:-1]) + [self.dim])  # noqa: RUF005 (TorchScript)
