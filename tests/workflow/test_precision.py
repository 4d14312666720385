import logging

import pytest
import torch
from torch import nn

from afpe_monai.workflow import AutocastInferer, precision
from tests.runs import train


@pytest.fixture
def cpu(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "afpe_monai")
    return lambda native: monkeypatch.setattr(precision, "has_bfloat16", lambda device: native)


def dtype_of_second_step(inferer, layer, inputs):
    seen = []
    layer.register_forward_hook(lambda *call: seen.append(call[-1].dtype))
    assert [inferer(inputs, layer).dtype for _ in range(2)] == [torch.float32] * 2
    return seen[-1]


@pytest.mark.parametrize(
    ("amp", "native", "tokens", "dtype", "said"),
    [
        # A layer of 1,000 × 1,000 takes a million multiply-adds for each token.
        ("auto", True, 100, torch.bfloat16, "Training in bfloat16"),
        ("auto", True, 99, torch.float32, "this small"),
        ("auto", False, 100, torch.float32, "has no bfloat16"),
        (True, True, 100, torch.float32, None),
        (False, True, 100, torch.float32, None),
        ("always", True, 1, torch.bfloat16, None),
        ("always", False, 1, torch.bfloat16, "only emulates"),
    ],
)
def test_the_precision_follows_the_cpu_and_the_networks_size(cpu, caplog, amp, native, tokens, dtype, said):
    cpu(native)
    layer, inputs = nn.Linear(1000, 1000), torch.ones(2, tokens, 1000)
    assert dtype_of_second_step(AutocastInferer(amp), layer, inputs) == dtype
    assert [said in message for message in caplog.messages] == [True] * bool(said)


def test_3d_convolutions_stay_in_float32_on_a_cpu(cpu, monkeypatch):
    cpu(True)
    monkeypatch.setattr(precision, "LEAST_WORK", 0)
    layer, inputs = nn.Conv3d(1, 1, 1), torch.ones(1, 1, 2, 2, 2)
    assert dtype_of_second_step(AutocastInferer("auto"), layer, inputs) == torch.float32


@pytest.mark.parametrize(
    ("first", "was_native", "then", "bfloat16"),
    [
        ("auto", True, "auto", True),
        ("auto", False, "auto", False),
        (True, False, "auto", False),
        ("always", True, "auto", True),
        ("auto", True, False, False),
        ("auto", False, "always", True),
    ],
)
def test_a_run_keeps_its_precision_on_another_cpu_unless_told(
    cpu, monkeypatch, capsys, tmp_path, first, was_native, then, bfloat16
):
    monkeypatch.setattr(precision, "LEAST_WORK", 0)
    cpu(was_native)
    train("feret_mlp", tmp_path, epochs=1, amp=first)
    cpu(not was_native)
    for epochs in (2, 3):
        run = train("feret_mlp", tmp_path, epochs=epochs, resume=True, amp=then)
        assert torch.load(run.checkpoint)["bfloat16"] is bfloat16
    assert ("only emulates" in "".join(capsys.readouterr())) == (bfloat16 and was_native)
