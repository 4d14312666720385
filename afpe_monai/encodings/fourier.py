"""Fourier feature encodings: `[sin(2π pBᵀ) ‖ cos(2π pBᵀ)]` for a random frequency matrix B."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from afpe_monai.encodings.base import PositionEncoding, seeded_normal
from afpe_monai.encodings.scales import Scales, check_scales, scales_from_lengths, states_lengths
from afpe_monai.errors import InputError


def fourier_features(coordinates: Tensor, frequencies: Tensor) -> Tensor:
    """Features `(..., 2 * count)` of coordinates `(..., axes)` under frequencies `(count, axes)`."""
    angular = (2 * math.pi * frequencies.to(coordinates.dtype)).t().contiguous()
    # Not a matrix product, which autocast would round to 16 bits: phases need all of float32.
    phases = coordinates[..., :1] * angular[0]
    for axis in range(1, angular.shape[0]):
        phases = phases + coordinates[..., axis : axis + 1] * angular[axis]
    return torch.cat([phases.sin(), phases.cos()], dim=-1)


def draw_frequencies(dim: int, scales: Sequence[float], seed: int) -> Tensor:
    if dim % 2:
        raise InputError(f"Fourier features come in pairs, so their number must be even, not {dim}.")
    return seeded_normal((dim // 2, len(scales)), seed) * torch.tensor(scales)


class AFPE(PositionEncoding):
    """Anisotropic Fourier Feature Positional Encoding.

    Two points Δ apart have an expected similarity of `exp(−2π² Σ scales[i]² Δ[i]²)`.

    Args:
        dim: Number of features; even.
        scales: Each axis's standard deviation of frequencies, in cycles per unit of the coordinates, or
            correlation lengths such as "20 mm, 20 mm, 0.2 s" for coordinates in mm and seconds.
        seed: Seeds the frequencies, which are then part of the state dict.
        learn_scales: Train one positive scale per axis, starting from `scales`.
        tied_axes: Axes that share one scale while it is learned.
    """

    frequencies: Tensor
    initial_scales: Tensor
    log_gain: Tensor
    ties: Tensor

    def __init__(
        self,
        dim: int,
        scales: Scales,
        *,
        seed: int = 0,
        learn_scales: bool = False,
        tied_axes: Sequence[int] = (),
    ) -> None:
        scales = scales_from_lengths(scales) if states_lengths(scales) else scales
        super().__init__(dim, 1 if isinstance(scales, int | float) else len(scales))
        start = check_scales(scales, self.axes)
        self.register_buffer("frequencies", draw_frequencies(dim, start, seed))
        self.register_buffer("initial_scales", torch.tensor(start))
        self.register_buffer("ties", _tie_matrix(start, tied_axes if learn_scales else ()))
        # The same key either way, so that weights move between fixed and learned scales.
        if learn_scales:
            self.log_gain = nn.Parameter(torch.zeros(self.axes))
        else:
            self.register_buffer("log_gain", torch.zeros(self.axes))

    @property
    def scales(self) -> Tensor:
        """The current scale of each axis."""
        return self.initial_scales * self._gain().detach()

    def _gain(self) -> Tensor:
        return (self.ties * self.log_gain).sum(dim=1).exp()

    def encode(self, coordinates: Tensor) -> Tensor:
        return fourier_features(coordinates, self.frequencies * self._gain())


class IFPE(AFPE):
    """Isotropic Fourier features: AFPE with one scale for all axes."""

    def __init__(
        self, dim: int, axes: int, scale: float = 1.0, *, seed: int = 0, learn_scales: bool = False
    ) -> None:
        super().__init__(dim, [scale] * axes, seed=seed, learn_scales=learn_scales, tied_axes=range(axes))


class LFPE(PositionEncoding):
    """Learnable Fourier features: the whole frequency matrix is trained, from a normal draw at `scales`."""

    def __init__(self, dim: int, axes: int, scales: float | Sequence[float] = 1.0, *, seed: int = 0) -> None:
        super().__init__(dim, axes)
        self.frequencies = nn.Parameter(draw_frequencies(dim, check_scales(scales, axes), seed))

    def encode(self, coordinates: Tensor) -> Tensor:
        return fourier_features(coordinates, self.frequencies)


def _tie_matrix(scales: Sequence[float], tied_axes: Sequence[int]) -> Tensor:
    """The matrix that replaces the values of tied axes by their mean."""
    tied = sorted(set(tied_axes))
    if not all(axis in range(len(scales)) for axis in tied):
        raise InputError(f"tied_axes {list(tied_axes)} must lie between 0 and {len(scales) - 1}.")
    if len({scales[axis] for axis in tied}) > 1:
        raise InputError(f"The tied axes {tied} must start from equal scales; got {list(scales)}.")
    ties = torch.eye(len(scales))
    for axis in tied:
        ties[axis, tied] = 1 / len(tied)
    return ties
