import pytest
import torch
from torch.profiler import profile

from afpe_monai.networks import blocks
from afpe_monai.networks.blocks import attend

BATCH, HEADS, TOKENS, FEATURES = 2, 3, 13, 8


@pytest.fixture(autouse=True)
def native(monkeypatch):
    monkeypatch.setattr(blocks, "has_bfloat16", lambda: True)
    torch.manual_seed(0)


def heads(dtype):
    return torch.randn(3, BATCH, TOKENS, HEADS, FEATURES).to(dtype).transpose(2, 3).requires_grad_()


def by_definition(query, key, value, valid):
    scores = (query @ key.mT / FEATURES**0.5).exp() * (1 if valid is None else valid[:, None, None])
    return scores / scores.sum(-1, keepdim=True) @ value


def takes_blocks(inputs):
    with profile() as profiler:
        attend(*inputs, None).sum().backward()
    return "_BlockwiseGradientBackward" in {event.key for event in profiler.key_averages()}


@pytest.mark.parametrize(
    "valid", [None, torch.arange(TOKENS) < torch.tensor([[9], [4]])], ids=["all", "padded"]
)
@pytest.mark.parametrize("scores_at_once", [1, 5 * TOKENS, 4 * TOKENS**2, 2**22])
def test_gradients_in_blocks_are_those_of_the_definition(monkeypatch, scores_at_once, valid):
    monkeypatch.setattr(blocks, "SCORES_AT_ONCE", scores_at_once)
    inputs, direction = heads(torch.bfloat16), heads(torch.bfloat16)[0].detach()
    exact = inputs.detach().double().requires_grad_()
    attend(*inputs, valid).backward(direction)
    by_definition(*exact, valid).backward(direction.double())
    for found, expected in zip(inputs.grad, exact.grad, strict=True):
        assert (found - expected).norm() < 0.01 * expected.norm()  # bfloat16 has steps of 2⁻⁷
        assert not found[expected == 0].any()


def test_only_native_bfloat16_takes_blocks(monkeypatch):
    assert takes_blocks(heads(torch.bfloat16))
    assert not takes_blocks(heads(torch.float32))
    monkeypatch.setattr(blocks, "has_bfloat16", lambda: False)
    assert not takes_blocks(heads(torch.bfloat16))
