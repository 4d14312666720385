import logging

import pytest
import torch
from torch import nn

from afpe_monai import Trainer
from afpe_monai.bundle.config import resolve
from afpe_monai.workflow import Bundle, optimization
from afpe_monai.workflow.optimization import Precision
from tests.runs import tiny, train


@pytest.fixture
def cpu(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "afpe_monai")
    return lambda native: monkeypatch.setattr(optimization, "has_bfloat16", lambda device: native)


def dtype_of_second_step(amp, layer, inputs):
    precision = Precision(amp, torch.device("cpu"), layer)
    for _ in range(2):
        with precision.autocast(len(inputs)):
            output = layer(inputs)
    return output.dtype


@pytest.mark.parametrize(
    ("amp", "native", "tokens", "dtype", "said"),
    [
        # A layer of 1,000 × 1,000 takes a million multiply-adds for each token.
        ("auto", True, 100, torch.bfloat16, "Training in bfloat16"),
        ("auto", True, 99, torch.float32, "Training in float32"),
        ("auto", False, 100, torch.float32, None),
        (True, True, 100, torch.float32, None),
        (False, True, 100, torch.float32, None),
        ("always", True, 1, torch.bfloat16, None),
        ("always", False, 1, torch.bfloat16, "only emulates"),
    ],
)
def test_the_precision_follows_the_cpu_and_the_networks_size(cpu, caplog, amp, native, tokens, dtype, said):
    cpu(native)
    layer, inputs = nn.Linear(1000, 1000), torch.ones(2, tokens, 1000)
    assert dtype_of_second_step(amp, layer, inputs) == dtype
    assert [said in message for message in caplog.messages] == [True] * bool(said)


def test_3d_convolutions_stay_in_float32_on_a_cpu(cpu, monkeypatch):
    cpu(True)
    monkeypatch.setattr(optimization, "LEAST_FLOPS", 0)
    layer, inputs = nn.Conv3d(1, 1, 1), torch.ones(1, 1, 2, 2, 2)
    assert dtype_of_second_step("auto", layer, inputs) == torch.float32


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
    monkeypatch.setattr(optimization, "LEAST_FLOPS", 0)
    cpu(was_native)
    train("feret_mlp", tmp_path, epochs=1, amp=first)
    cpu(not was_native)
    for epochs in (2, 3):
        run = train("feret_mlp", tmp_path, epochs=epochs, resume=True, amp=then)
        assert torch.load(run.checkpoint)["bfloat16"] is bfloat16
    assert ("only emulates" in "".join(capsys.readouterr())) == (bfloat16 and was_native)


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
def test_a_gpu_without_bfloat16_gets_float16(cpu, native, dtype):
    cpu(native)
    assert Precision("auto", torch.device("cuda"), nn.Linear(1, 1)).dtype == dtype


@pytest.mark.parametrize("limit", [1e-3, 1e9])
def test_gradients_are_unscaled_before_they_are_clipped(limit):
    """With plain SGD the first update shows the gradient: clipped to the limit, or else the unscaled one."""

    def update(scaled):
        settings = tiny("feret_mlp", epochs=1, batch_size=64, max_grad_norm=limit, output_dir=None)
        settings |= {"optimizer": {"_target_": "torch.optim.SGD"}, "train#trainer#amp": True}
        settings |= {"learning_rate": 1.0, "weight_decay": 0, "warmup": 0, "decay": 1}
        trainer = Trainer(resolve(Bundle.find("feret_mlp"), overrides=settings))
        trainer.precision.scaler = torch.amp.GradScaler("cpu", enabled=scaled)
        before = nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
        trainer.run()
        return (nn.utils.parameters_to_vector(trainer.model.parameters()) - before).norm().item()

    assert update(True) == pytest.approx(min(limit, update(False)), rel=0.01)
