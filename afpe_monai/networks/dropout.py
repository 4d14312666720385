"""Dropout that needs a quarter of the random numbers, which a CPU draws on one thread."""

import torch
from torch import Tensor, nn
from torch.nn import functional

LEVELS = 2**16


class Dropout(nn.Dropout):
    """`nn.Dropout`. On a CPU each element gets 16 random bits, so `p` is rounded to a multiple of 2⁻¹⁶."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch with this one test)
            if self.training and input.is_cpu and 0 < self.p < 0.99 and not torch.compiler.is_compiling():
                return _drop(input, round(self.p * LEVELS))
        return functional.dropout(input, self.p, self.training)


def _drop(values: Tensor, dropped_levels: int) -> Tensor:
    words = torch.empty(values.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    levels = words.view(torch.int16)[: values.numel()].view(values.shape)
    kept = (levels >= dropped_levels - LEVELS // 2).to(values.dtype)
    return values * kept.mul_(LEVELS / (LEVELS - dropped_levels))
