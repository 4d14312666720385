import math

import numpy as np
import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional

from afpe_monai import InputError
from afpe_monai.tasks import Multiclass, Multilabel, Regression
from afpe_monai.workflow.optimization import TaskLoss
from tests.runs import train


def weighted_loss(task, targets, weights):
    return TaskLoss(task, None, weights, targets)


def test_balanced_classes_are_weighed_as_by_scikit_learn():
    labels, output = torch.tensor([0, 0, 0, 1, 1, 2]), torch.randn(6, 4)
    targets = functional.one_hot(labels, 4).float()  # the last class has no case
    weights = compute_class_weight("balanced", classes=np.arange(3), y=labels.numpy())
    expected = functional.cross_entropy(output, labels, torch.tensor([*weights, 1]).float())
    torch.testing.assert_close(
        weighted_loss(Multiclass(tuple("abcd")), targets, "balanced")(output, targets), expected
    )


@pytest.mark.parametrize(("stated", "positive"), [("balanced", [3.0, 0.5]), ([2, 5], [2.0, 5.0])])
def test_a_findings_weight_is_that_of_its_positive_cases(stated, positive):
    targets, output = torch.tensor([[1, 1], [0, 1], [0, 0], [0, math.nan]]), torch.randn(4, 2)
    expected = functional.binary_cross_entropy_with_logits(
        output, targets, pos_weight=torch.tensor(positive), reduction="none"
    )
    loss = weighted_loss(Multilabel(("a", "b")), targets, stated)
    torch.testing.assert_close(loss(output, targets), expected.nanmean())


def test_weights_that_do_not_fit_are_refused():
    with pytest.raises(InputError, match="one for each of a, b"):
        weighted_loss(Multiclass(("a", "b")), torch.eye(2), [1, 2, 3])
    with pytest.raises(InputError, match="task is regression"):
        weighted_loss(Regression(("ef",)), torch.ones(2, 1), "balanced")


def test_the_setting_reaches_the_loss(tmp_path):
    plain, doubled = (
        train("organ3d_afpe", tmp_path / name, epochs=1, learning_rate=1e-9, class_weights=weights).history()
        for name, weights in (("plain", [1] * 11), ("doubled", [2] * 11))
    )
    assert doubled[0]["loss"] == pytest.approx(2 * plain[0]["loss"], rel=1e-4)
