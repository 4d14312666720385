import math

import pytest
import torch
from torch import nn

from afpe_monai import Trainer
from afpe_monai.analysis.predictions import read_predictions
from afpe_monai.bundle.config import resolve
from afpe_monai.tasks import Multilabel
from afpe_monai.workflow import Bundle
from afpe_monai.workflow.optimization import MovingAverage, TaskLoss, schedule
from afpe_monai.workflow.run import best_epoch
from tests.runs import tiny, train


@pytest.mark.parametrize(("metric", "epoch"), [("r2", 3), ("auroc", 3), ("mae", 2), ("rmse", 2)])
def test_the_best_epoch_goes_by_the_metrics_direction_and_skips_nan(metric, epoch):
    scores = [math.nan, 0.1, 0.9, 0.5, math.inf]
    history = [{"epoch": row + 1, f"val_{metric}": score} for row, score in enumerate(scores)]
    assert best_epoch(history, metric)["epoch"] == epoch
    assert best_epoch(history[:1], metric) is None


def test_unknown_labels_are_left_out_of_the_loss():
    output = torch.tensor([[0.0, 5.0], [math.log(3), -5.0]], requires_grad=True)
    loss = TaskLoss(Multilabel(("a", "b")))(output, torch.tensor([[1, math.nan], [0, math.nan]]))
    loss.backward()
    assert loss.item() == pytest.approx((math.log(2) + math.log(4)) / 2)
    assert not output.grad[:, 1].any()


def test_regressions_are_clipped_to_what_is_possible(tmp_path):
    run = train("echonet_afpe", tmp_path, epochs=1, postprocessing_limits={"ef": [200, 300]})
    assert set(read_predictions(run.validation_file).predicted.ravel()) == {200}


@pytest.mark.parametrize(
    ("decay", "done", "factor"),
    [(0.97, 5, 0.5), (0.97, 12.5, 0.97**2), ("cosine", 20, 0.5), ("cosine", 30, 0), ("linear", 19.5, 0.5)],
)
def test_the_schedule_warms_up_and_decays(decay, done, factor):
    assert schedule(done, 30, 10, decay) == pytest.approx(factor)


def test_learned_scales_have_their_own_rate_and_no_decay():
    settings = tiny("organ3d_afpe", learn_scales=True, scale_learning_rate=0.3, weight_decay=0.1)
    trainer = Trainer(resolve(Bundle.find("organ3d_afpe"), overrides=settings | {"output_dir": None}))
    weights, scales = trainer.optimizer.param_groups
    assert (scales["lr"], scales["weight_decay"], weights["weight_decay"]) == (0.3, 0, 0.1)
    assert [part.shape for part in scales["params"]] == [(3,)]


def test_averaged_weights_are_the_mean_of_the_first_steps():
    network = nn.Linear(1, 1, bias=False)
    average = MovingAverage(network, 3)
    for step, value in enumerate([1.0, 2.0, 9.0], 1):
        network.weight.data.fill_(value)
        average.update(step)
    assert average.network.weight.item() == pytest.approx(4)
