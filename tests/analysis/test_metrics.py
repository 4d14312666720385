from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics as oracle

from afpe_monai.analysis.predictions import build_scorer, score
from afpe_monai.errors import InputError
from afpe_monai.tasks.base import higher_is_better
from tests.analysis.examples import KINDS, example

ORACLES = {
    "auroc": oracle.roc_auc_score,
    "auprc": oracle.average_precision_score,
    "r2": oracle.r2_score,
    "mae": oracle.mean_absolute_error,
    "rmse": oracle.root_mean_squared_error,
}
FAMILIES = {"multiclass": ["auroc"], "multilabel": ["auprc", "auroc"], "regression": ["r2", "mae", "rmse"]}


def expected_scores(kind, true, predicted):
    expected = {}
    for family in FAMILIES[kind]:
        expected[family] = ORACLES[family](true, predicted)
        expected |= {
            f"{family}_{n}": ORACLES[family](true[:, i], predicted[:, i]) for i, n in enumerate("abc")
        }
    if kind == "multiclass":
        expected["accuracy"] = oracle.accuracy_score(true.argmax(1), predicted.argmax(1))
    return expected


@pytest.mark.parametrize("kind", KINDS)
def test_scores_match_scikit_learn_with_ties(kind):
    run = example(kind)
    assert score(run) == pytest.approx(expected_scores(kind, run.true, run.predicted), abs=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_a_weight_is_a_repeated_case(kind):
    run = example(kind)
    draws = np.random.default_rng(0).integers(120, size=(3, 120))
    scores = build_scorer(run)(np.stack([np.bincount(draw, minlength=120) for draw in draws], 1, dtype=float))
    for index, draw in enumerate(draws):
        expected = expected_scores(kind, run.true[draw], run.predicted[draw])
        assert {name: scores[name][index] for name in expected} == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_unlabelled_cases_are_left_out(kind):
    run = example(kind)
    run.true[:30] = np.nan
    assert score(run) == pytest.approx(expected_scores(kind, run.true[30:], run.predicted[30:]))


def test_an_unknown_cell_costs_only_its_own_class():
    run = example("multilabel")
    run.true[:50, 0] = np.nan
    scores = score(run)
    assert scores["auprc_a"] == pytest.approx(ORACLES["auprc"](run.true[50:, 0], run.predicted[50:, 0]))
    assert scores["auprc_b"] == pytest.approx(ORACLES["auprc"](run.true[:, 1], run.predicted[:, 1]))


@pytest.mark.parametrize(
    ("kind", "constant"),
    [
        ("multilabel", 0),
        ("multilabel", 1),
        ("multilabel", np.nan),
        ("regression", 0.1),
        ("regression", np.nan),
    ],
)
def test_an_output_that_never_varies_is_left_out_of_the_mean(kind, constant):
    run = example(kind)
    metric = run.task.choose_metric(None)
    run.true[:, 0] = constant
    scores = score(run)
    assert np.isnan(scores[f"{metric}_a"])
    assert scores[metric] == pytest.approx(ORACLES[metric](run.true[:, 1:], run.predicted[:, 1:]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_one_broken_prediction_gives_no_plausible_score(kind, broken):
    run = example(kind)
    names = list(score(run))
    run.predicted[7, 1] = broken
    assert list(score(run)) == names
    assert np.isnan(list(score(run).values())).all()


def test_r2_survives_float32_and_a_large_offset():
    run = example("regression")
    true, predicted = (np.float32(values + 1e5) for values in (run.true, run.predicted))
    expected = oracle.r2_score(true.astype(float), predicted.astype(float))
    assert score(replace(run, true=true, predicted=predicted))["r2"] == pytest.approx(expected)


def test_headlines():
    def names(run):
        return run.task.headline

    assert names(example("multiclass")) == ["auroc", "accuracy"]
    assert names(example("multilabel")) == ["auprc", "auroc"]
    assert names(example("regression", outputs=["ef"])) == ["r2", "mae", "rmse"]
    assert {"r2", "r2_min", "mae_max"} <= set(names(example("regression", outputs=["min", "max"])))


def test_directions():
    assert all(map(higher_is_better, ["auroc", "auprc_mae", "accuracy", "r2_min"]))
    assert not any(map(higher_is_better, ["mae", "rmse_max"]))
    with pytest.raises(InputError, match="Did you mean 'auroc'"):
        higher_is_better("auc")


def test_scoring_needs_labels():
    with pytest.raises(InputError, match="no true values"):
        score(replace(example("regression"), true=None))
