import math

import pytest
import torch
from afpe_monai.workflow.history import best_epoch
from ignite.engine import Engine
from torch import nn

from afpe_monai import AFPEViT
from afpe_monai.tasks import Multilabel, Regression
from afpe_monai.workflow import AverageWeights, Schedule, TaskLoss, ToPredictiond, parameter_groups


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


def test_regressions_are_clipped_to_what_is_possible():
    clip = ToPredictiond(Regression(("ef", "other")), {"ef": [0, 100]})
    assert clip({"pred": torch.tensor([[120.0, 120], [-3, -3]])})["pred"].tolist() == [[100, 120], [0, -3]]


@pytest.mark.parametrize(
    ("decay", "done", "factor"),
    [(0.97, 5, 0.5), (0.97, 12.5, 0.97**2), ("cosine", 20, 0.5), ("cosine", 30, 0)],
)
def test_the_schedule_warms_up_and_decays(decay, done, factor):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    assert Schedule(optimizer, 10, decay).factor(done, 30) == pytest.approx(factor)


def test_learned_scales_have_their_own_rate_and_no_decay():
    network = AFPEViT(1, None, 4, 12, 12, 1, 1, learn_scales=True)
    weights, scales = torch.optim.AdamW(parameter_groups(network, 0.3), 0.01, weight_decay=0.1).param_groups
    assert (scales["lr"], scales["weight_decay"], weights["weight_decay"]) == (0.3, 0, 0.1)
    assert [part.shape for part in scales["params"]] == [(3,)]


def test_averaged_weights_are_the_mean_of_the_first_epoch():
    network = nn.Linear(1, 1, bias=False)
    average, engine = AverageWeights(network, 1), Engine(lambda _, value: network.weight.data.fill_(value))
    average.attach(engine)
    engine.run([1.0, 2.0, 9.0])
    assert average.network.weight.item() == pytest.approx(4)
