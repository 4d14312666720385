"""Attention that trains faster in bfloat16 on CPUs with AMX, where PyTorch's own gradient gains nothing."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

SCORES_AT_ONCE = 2**22


def attend(query: Tensor, key: Tensor, value: Tensor, valid: Tensor | None) -> Tensor:
    """Self-attention over `(batch, heads, tokens, features)`, to those that are `valid` `(batch, tokens)`."""
    mask = None if valid is None else valid[:, None, None]
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch with this one test)
        if _suits_blocks(query):
            return _BlockwiseGradient.apply(query, key, value, mask)
    return functional.scaled_dot_product_attention(query, key, value, mask)


def _suits_blocks(query: Tensor) -> bool:
    if not query.requires_grad or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return query.is_cpu and query.dtype == torch.bfloat16 and has_amx()


@cache
def has_amx() -> bool:
    cpu: dict = getattr(torch.cpu, "get_capabilities", dict)()  # from torch 2.11
    return bool(cpu.get("amx_bf16"))


class _BlockwiseGradient(torch.autograd.Function):
    """The fused kernel forward. Backward, the weights are computed again, a block at a time."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        return functional.scaled_dot_product_attention(query, key, value, mask)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        *inputs, mask = ctx.saved_tensors
        shape, scale = gradient.shape, gradient.shape[-1] ** -0.5
        query, key, value, gradient = (part.flatten(0, 1).contiguous() for part in (*inputs, gradient))
        query = query * scale
        padding = None if mask is None else ~mask[:, 0].repeat_interleave(shape[1], dim=0)
        # A product copies a transposed factor, so only the narrow ones are ever transposed.
        key_columns, value_columns = key.mT.contiguous(), value.mT.contiguous()
        to_query = torch.empty_like(query)
        # Sums over several blocks of queries would lose digits in bfloat16.
        sums = key.dtype if shape[2] ** 2 <= SCORES_AT_ONCE else torch.float32
        to_key, to_value = (torch.zeros_like(key_columns, dtype=sums) for _ in range(2))
        # Fresh memory for each block would cost more in page faults than the blocks save.
        count, tokens = query.shape[:2]
        scratch = query.new_empty(3, min(count * tokens**2, max(tokens, SCORES_AT_ONCE)))
        for heads, rows in _blocks(count, tokens):
            size = torch.Size([*query[heads, rows].shape[:2], tokens])
            scores, weights, to_scores = scratch[:, : size.numel()].unflatten(1, size)
            torch.bmm(query[heads, rows], key_columns[heads], out=scores)
            if padding is not None:
                scores.masked_fill_(padding[heads], -torch.inf)
            torch.softmax(scores, dim=-1, out=weights)
            to_weights = torch.bmm(gradient[heads, rows], value_columns[heads], out=scores)
            torch._softmax_backward_data(to_weights, weights, -1, weights.dtype, grad_input=to_scores)
            to_query[heads, rows] = to_scores @ key[heads]
            to_key[heads] += query[heads, rows].mT.contiguous() @ to_scores
            to_value[heads] += gradient[heads, rows].mT.contiguous() @ weights
        return (to_query * scale).view(shape), to_key.mT.view(shape), to_value.mT.view(shape), None


def _blocks(heads: int, tokens: int) -> Iterator[tuple[slice, slice]]:
    """Heads and queries that have at most `SCORES_AT_ONCE` scores."""
    rows = max(1, min(tokens, SCORES_AT_ONCE // tokens))
    group = max(1, SCORES_AT_ONCE // (rows * tokens))
    for head, row in product(range(0, heads, group), range(0, tokens, rows)):
        yield slice(head, head + group), slice(row, row + rows)
