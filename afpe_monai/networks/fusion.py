"""How one encoder reads a whole patient: the tokens of several series, and clinical covariates."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from afpe_monai.errors import InputError
from afpe_monai.networks.base import Tokens

SERIES_DROPOUT = 0.15


class SeriesFusion(nn.Module):
    """Projects the patches of each sample's series, which stay on their own grids, into one sequence.

    Args:
        count: How many series a sample may have. Each gets a projection of its own, which tells them apart.
        values: In a patch.
        width: Of the tokens.
        dropout: While training, the chance that a series is left out.
        norm: Whether a LayerNorm follows the projection.

    Attributes:
        seen_apart: `(count, count)`: whether two series ever lay in different frames in a training sample.
    """

    seen_apart: Tensor

    def __init__(self, count: int, values: int, width: int, dropout: float, norm: bool = False) -> None:
        super().__init__()
        if not 0 <= dropout < 1:
            raise InputError(f"series_dropout must be from 0 and under 1; got {dropout}.")
        self.dropout = float(dropout)
        bound = values**-0.5  # As in `nn.Linear`.
        self.weight = nn.Parameter(torch.empty(count, values, width).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(count, 1, width).uniform_(-bound, bound))
        self.norm = nn.LayerNorm(width) if norm else nn.Identity()
        self.register_buffer("seen_apart", torch.zeros(count, count, dtype=torch.bool))

    def forward(
        self, tokens: Tokens, slots: Tensor | None, placement: Tensor | None, frames: Tensor | None
    ) -> Tokens:
        """From the `tokens` of each image to those of each sample. The other arguments are a `Batch`'s."""
        if slots is None:
            raise InputError("This network reads several series. Give it a batch from Predictor.prepare.")
        present = (drop_series(slots, self.dropout) if self.training else slots) >= 0
        rows, images = slots.clamp(min=0), tokens.features.shape[0]
        features = torch.einsum("bstc,scd->bstd", tokens.features[rows], self.weight) + self.bias
        coordinates = tokens.coordinates.expand(images, -1, -1)[rows]
        if placement is not None and frames is not None:
            coordinates = _in_patient(coordinates, placement[rows], frames, present)
            if self.training:
                self.seen_apart.logical_or_(lie_apart(slots, frames).any(dim=0))
        valid, unpadded = present.unsqueeze(2).expand(-1, -1, features.shape[2]), tokens.valid
        if unpadded is not None:
            valid = valid & unpadded[rows]
        return Tokens(self.norm(features).flatten(1, 2), coordinates.flatten(1, 2), valid.flatten(1))


def drop_series(slots: Tensor, chance: float) -> Tensor:
    """`slots` with series missing at random, but never all of a sample's."""
    draws = torch.rand(slots.shape, device=slots.device).masked_fill(slots < 0, -1.0)
    return slots.masked_fill((draws < chance) & (draws < draws.amax(dim=1, keepdim=True)), -1)


def lie_apart(slots: Tensor, frames: Tensor) -> Tensor:
    """`(samples, series, series)`: which two series are both there, and share no frame of reference."""
    present = slots >= 0
    return (frames.unsqueeze(2) != frames.unsqueeze(1)) & present.unsqueeze(2) & present.unsqueeze(1)


def _in_patient(coordinates: Tensor, placement: Tensor, frames: Tensor, present: Tensor) -> Tensor:
    """Zero is the mean centre of the series that share a frame: a scanner's own says nothing of anatomy."""
    directions, centres = placement[..., :3], placement[..., 3]
    # Sums, since autocast would round a matrix product to 16 bits.
    shared = ((frames.unsqueeze(2) == frames.unsqueeze(1)) & present.unsqueeze(1)).unsqueeze(3)
    zero = (shared * centres.unsqueeze(1)).sum(dim=2) / shared.sum(dim=2).clamp(min=1)
    return (directions.unsqueeze(2) * coordinates.unsqueeze(3)).sum(dim=4) + (centres - zero).unsqueeze(2)


class CovariateScaler(nn.Module):
    """From covariates `(batch, covariates)` to features that have the mean 0 in the training cases.

    A number is standardised, and a category's index becomes one-hot. What is missing (NaN), or a category
    that no training case had, gets the mean, and sets a further feature for that covariate.

    Args:
        categories: How many each covariate has; 0 for a number.
    """

    source: Tensor
    category: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self, categories: Sequence[int]) -> None:
        super().__init__()
        columns = [(at, index) for at, count in enumerate(categories) for index in range(count) or [-1]]
        self.width = len(columns) + len(categories)
        for name, values in zip(("source", "category"), zip(*columns, strict=True), strict=True):
            self.register_buffer(name, torch.tensor(values), persistent=False)
        self.register_buffer("mean", torch.zeros(self.width))
        self.register_buffer("scale", torch.zeros(self.width))

    def forward(self, values: Tensor) -> Tensor:
        features = self._expand(values.masked_fill(self.missing(values), torch.nan))
        return ((features - self.mean) * self.scale).nan_to_num()

    def missing(self, values: Tensor) -> Tensor:
        """Which `values` count as missing."""
        own = values[:, self.source]
        is_seen = (own == self.category) & (self.mean[: len(self.source)] > 0)
        is_known = torch.where(self.category < 0, ~own.isnan(), is_seen)
        return torch.zeros_like(values).index_add(1, self.source, is_known.to(values.dtype)) == 0

    def fit(self, values: Tensor) -> None:
        """To the training cases. A feature that never varies in them stays 0."""
        features = self._expand(values.double())
        mean = features.nanmean(dim=0).nan_to_num()
        deviation = (features - mean).square().nanmean(dim=0).sqrt()
        is_number = nn.functional.pad(self.category < 0, [0, values.shape[1]])
        self.mean.copy_(mean)
        self.scale.copy_(
            torch.where(deviation > 1e-7 * mean.abs(), torch.where(is_number, 1 / deviation, 1), 0)
        )

    def _expand(self, values: Tensor) -> Tensor:
        own = values[:, self.source]
        own = torch.where((self.category < 0) | own.isnan(), own, (own == self.category).to(own.dtype))
        return torch.cat([own, values.isnan().to(own.dtype)], dim=1)
