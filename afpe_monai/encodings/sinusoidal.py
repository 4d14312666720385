"""The sinusoidal encoding of the original Transformer, applied to each axis in turn."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from afpe_monai.encodings.base import PositionEncoding
from afpe_monai.errors import InputError


class SPE(PositionEncoding):
    """Sines, then cosines, of `dim // (2 * axes)` geometrically spaced frequencies for each axis.

    It reads integer grid indices: on 0–1 positions most of its frequencies would be flat. Features that
    are left over when `2 * axes` does not divide `dim` are zero.
    """

    frequencies: Tensor

    def __init__(self, dim: int, axes: int, *, temperature: float = 1e4) -> None:
        super().__init__(dim, axes, reads_indices=True)
        count = dim // (2 * axes)
        if count == 0:
            raise InputError(f"SPE needs at least {2 * axes} features for {axes} axes, not {dim}.")
        if not 0 < temperature < math.inf:
            raise InputError(f"The temperature must be positive and finite, not {temperature}.")
        self.register_buffer("frequencies", float(temperature) ** (-torch.arange(count) / count))

    def encode(self, coordinates: Tensor) -> Tensor:
        phases = coordinates.unsqueeze(-1) * self.frequencies
        features = torch.cat([phases.sin(), phases.cos()], dim=-1).flatten(-2)
        return functional.pad(features, [0, self.dim - features.shape[-1]])
