"""Training on a device other than the CPU."""

from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from afpe_monai import Trainer
from afpe_monai.analysis.predictions import read_predictions
from afpe_monai.bundle.config import resolve
from afpe_monai.cli import main
from afpe_monai.errors import InputError
from afpe_monai.workflow import Bundle
from afpe_monai.workflow.optimization import TaskLoss
from tests.runs import TINY, evaluate, tiny, train

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))
FILES = {"feret_mlp": "mask.nii.gz", "chestx_afpe": "image.png", "echonet_afpe": "video.avi"}
SCANS = {
    name: Path(__file__).parents[1] / "stored" / "0.1.0" / FILES.get(name, "volume.nii.gz") for name in TINY
}


class OnDevice(TorchDispatchMode):
    """Refuses what a GPU would and the meta device does not: operands on the host, and on a Mac float64."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        operands = [each for each in tree_leaves((arguments, options)) if torch.is_tensor(each)]
        may_mix = function.overloadpacket in (torch.ops.aten.copy_, torch.ops.aten.index)
        assert may_mix or len({each.device for each in operands if each.dim()}) <= 1, function
        result = function(*arguments, **(options or {}))
        for each in tree_leaves(result):
            assert not (torch.is_tensor(each) and each.is_meta and each.dtype == torch.float64), function
        return result


def step_on_meta(name, spoil=None, **settings):
    """The meta device holds no values, so any read back to the host fails."""
    unfused = {} if name == "segment_afpe" else {"optimizer#fused": False}
    settings = tiny(name, amp=False, output_dir=None, **unfused, **settings)
    trainer = Trainer(resolve(Bundle.find(name), overrides=settings))
    names = {weight: name for name, weight in trainer.model.named_parameters()}
    for module in (trainer.model, trainer.average.network, trainer.loss_function):
        module.to("meta")
    for group in trainer.optimizer.param_groups:
        group["params"] = [trainer.model.get_parameter(names[weight]) for weight in group["params"]]
    if spoil:
        trainer.model.register_forward_hook(lambda _, inputs, output: spoil(output))
    trainer.state.device, trainer.state.iteration = torch.device("meta"), trainer.accumulation_steps
    batch = next(iter(trainer.data_loader))
    stepped = []
    trainer.optimizer.register_step_pre_hook(
        lambda *_: stepped.extend(each.grad.device.type for each in trainer.model.parameters())
    )
    with OnDevice(), patch("torch.autocast", lambda *_, **__: nullcontext()):  # It knows no meta device.
        trainer._iteration(trainer, batch)
    return stepped


PHYSICAL = {"coordinates": "physical", "learn_scales": True, "class_weights": "balanced"}


@pytest.mark.parametrize(("name", "settings"), [*((name, {}) for name in TINY), ("organ3d_afpe", PHYSICAL)])
def test_a_whole_step_stays_on_its_device(name, settings):
    assert set(step_on_meta(name, **settings)) == {"meta"}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda output: output * output.sum().item(), "meta"),
        (lambda output: output @ torch.eye(output.shape[1]), "aten.mm"),
        (lambda output: output.double(), "aten._to_copy"),
    ],
)
def test_a_step_that_leaves_its_device_is_caught(spoil, cause):
    with pytest.raises((AssertionError, RuntimeError), match=cause):
        step_on_meta("feret_mlp", spoil)


def test_a_loss_that_no_step_checked_stops_the_run_before_it_saves(tmp_path, monkeypatch):
    monkeypatch.setattr(TaskLoss, "forward", lambda self, output, target: output.sum() * torch.nan)
    with pytest.raises(InputError, match="no longer finite"):
        train("feret_mlp", tmp_path)
    assert not list(tmp_path.rglob("*.pt"))


@pytest.mark.parametrize(
    "device",
    # On the CPU too, so that this test is known to work wherever it has to skip.
    [
        "cpu",
        CUDA,
    ],
)
@pytest.mark.parametrize("name", TINY)
def test_a_bundle_trains_resumes_evaluates_and_predicts(tmp_path, name, device):
    train(name, tmp_path / "run", epochs=1, device=device)
    trained = train(name, tmp_path / "run", epochs=2, device=device, resume=True)
    assert [row["epoch"] for row in trained.history()] == [1, 2]
    assert {weight.device.type for weight in torch.load(trained.weights).values()} == {"cpu"}

    found = {}
    for place in {device, "cpu"}:
        evaluate(trained, tmp_path / place, device=place)
        main(
            [
                "predict",
                str(trained.root),
                str(SCANS[name]),
                "--device",
                place,
                "--output",
                str(tmp_path / f"{place}.csv"),
            ]
        )
        files = tmp_path / place / "predictions.csv", tmp_path / f"{place}.csv"
        found[place] = np.concatenate([read_predictions(file).predicted for file in files])
    assert np.isfinite(found[device]).all()
    np.testing.assert_allclose(found[device], found["cpu"], rtol=0.02, atol=0.02)
