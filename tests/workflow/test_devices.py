"""Training on a device other than the CPU."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from monai.engines import SupervisedTrainer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from afpe_monai.analysis.predictions import read_predictions
from afpe_monai.cli import main
from afpe_monai.errors import InputError
from afpe_monai.workflow import TaskLoss
from tests.runs import TINY, evaluate, train
from tests.test_stored_0_1_0 import INPUTS, RELEASES

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))
SCANS = {name: RELEASES[0] / file for name, file in (INPUTS | {"segment_afpe": "volume.nii.gz"}).items()}


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        for each in tree_leaves(result):
            assert not (torch.is_tensor(each) and each.is_meta and each.dtype == torch.float64), function
        return result


PHYSICAL = {"coordinates": "physical", "learn_scales": True, "class_weights": "balanced"}


@pytest.mark.parametrize(("name", "settings"), [*((name, {}) for name in TINY), ("organ3d_afpe", PHYSICAL)])
def test_a_step_stays_on_its_device(tmp_path, monkeypatch, name, settings):
    """The meta device holds no values, so a copy to the host fails, as does a tensor made on the CPU."""

    def step(trainer):
        network, batch = trainer.network.to("meta").train(), next(iter(trainer.data_loader))
        with NoFloat64():
            image, label, _, geometry = trainer.prepare_batch(batch, "meta")
            trainer.loss_function(network(image, **geometry), label).backward()
        assert all(weight.grad.is_meta for weight in network.parameters())
        raise InputError("stepped")

    monkeypatch.setattr(SupervisedTrainer, "run", step)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it knows no meta device
    with pytest.raises(InputError, match="stepped"):
        train(name, tmp_path, **settings)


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
