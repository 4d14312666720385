"""Forms of AFPE that depend only on the offset between two tokens.

They mean the same in a crop as in a whole scan. Both act on the queries and keys of an attention layer.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from afpe_monai.encodings.base import seeded_normal
from afpe_monai.encodings.scales import check_scales
from afpe_monai.errors import InputError


class RotaryAFPE(nn.Module):
    """Turns each pair of features by an angle that grows with the position, at a random frequency.

    Args:
        dim_head: The features of one head, an even number.
        num_heads: Each head has its own frequencies.
        scales: One for each axis, as for `AFPE`: 1 / (2π × the correlation length).
    """

    frequencies: Tensor

    def __init__(self, dim_head: int, num_heads: int, scales: Sequence[float], seed: int = 0) -> None:
        super().__init__()
        if dim_head % 2:
            raise InputError(f"Rotary AFPE turns pairs of features, so a head cannot have {dim_head}.")
        spread = _inverse_lengths(scales).unsqueeze(1)
        self.register_buffer(
            "frequencies", spread * seeded_normal((num_heads, len(spread), dim_head // 2), seed)
        )

    def forward(self, features: Tensor, coordinates: Tensor) -> Tensor:
        """`features` `(batch, heads, tokens, dim_head)` at `coordinates` `(batch or 1, tokens, axes)`."""
        # No matrix product, which autocast would round to bfloat16.
        angles = (coordinates[:, None, :, :, None] * self.frequencies[:, None]).sum(dim=-2)
        cosine, sine = angles.cos(), angles.sin()
        first, second = features.chunk(2, dim=-1)
        return torch.cat([first * cosine - second * sine, first * sine + second * cosine], dim=-1)


class DistanceAFPE(nn.Module):
    """Lowers each attention score by ½ Σ (offset / length)², the logarithm of AFPE's expected similarity.

    It appends features to queries and keys, so no matrix of all pairs is made. They cancel each other
    nearly, so multiply them in float32, and keep the coordinates near zero.

    Args:
        scales: One for each axis, as for `AFPE`.
    """

    inverse_lengths: Tensor

    def __init__(self, scales: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("inverse_lengths", _inverse_lengths(scales))

    def forward(self, query: Tensor, key: Tensor, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        """A longer `query` and `key`, both `(batch, heads, tokens, features)`. Scale the query beforehand.

        Their product lacks a term that is the same for all keys, which softmax would remove.
        """
        places = (coordinates * self.inverse_lengths)[:, None].expand(query.shape[0], query.shape[1], -1, -1)
        offset = -0.5 * places.square().sum(dim=-1, keepdim=True)
        return (
            torch.cat([query, places, torch.ones_like(offset)], dim=-1),
            torch.cat([key, places, offset], dim=-1),
        )


def _inverse_lengths(scales: Sequence[float]) -> Tensor:
    return 2 * math.pi * torch.tensor(check_scales(scales, len(scales)))
