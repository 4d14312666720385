"""Calibration, thresholds, agreement and subgroups, against scikit-learn, SciPy and closed forms."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

from afpe_monai.analysis.calibration import Calibration, choose_threshold, conformal_margin, fit_temperature
from afpe_monai.analysis.clinical import find_subgroups
from afpe_monai.analysis.evaluation import write_evaluation
from afpe_monai.analysis.predictions import Predictions, read_predictions
from afpe_monai.files import read_json
from afpe_monai.tasks import Multiclass, Multilabel, Regression

CLASSES, FINDINGS = Multiclass(("a", "b", "c")), Multilabel(("a", "b", "c"))


def cases(task, predicted, true, **more):
    return Predictions(task, list(map(str, range(len(true)))), np.array(predicted), np.array(true), **more)


def overconfident(task, count, factor):
    """Labels drawn from some logits, and predictions from `factor` times those."""
    random = np.random.default_rng(0)
    logits = 1.5 * random.normal(size=(count, 3))
    if task is FINDINGS:
        return cases(
            task, special.expit(factor * logits), 1.0 * (random.random((count, 3)) < special.expit(logits))
        )
    true = random.multinomial(1, special.softmax(logits, axis=1)).astype(float)
    return cases(task, special.softmax(factor * logits, axis=1), true)


def at(predictions):
    """The predictions as they would be with their logits divided by a temperature."""
    if isinstance(predictions.task, Multiclass):
        logits = np.log(predictions.predicted.clip(1e-300))
        return lambda t: replace(predictions, predicted=special.softmax(logits / t, axis=1))
    return lambda t: replace(predictions, predicted=special.expit(special.logit(predictions.predicted) / t))


def evaluated(predictions, folder, **options):
    write_evaluation(predictions, folder, {}, seed=0, resamples=200, **{"report": False, **options})
    return read_json(folder / "metrics.json")


def values(row):
    return {name: each["value"] for name, each in row.items() if isinstance(each, dict)}


@pytest.mark.parametrize("task", [CLASSES, FINDINGS])
@pytest.mark.parametrize("factor", [0.5, 2.5])
def test_the_temperature_undoes_a_known_overconfidence(task, factor):
    assert fit_temperature(at(overconfident(task, 20_000, factor))) == pytest.approx(factor, rel=0.04)


def test_a_flawless_validation_gives_platts_probability_and_not_certainty():
    flawless = cases(Multiclass(("a", "b")), [[0.8, 0.2], [0.2, 0.8]] * 4, [[1.0, 0], [0, 1]] * 4)
    assert at(flawless)(fit_temperature(at(flawless))).predicted.max() == pytest.approx(9 / 10, abs=2e-3)


def test_thresholds_lie_between_two_cases():
    predicted, true = (
        np.array([0.9, 0.8, 0.7, 0.5, 0.4, 0.3, 0.1, 0.6]),
        np.array([1, 1, 1, 0, 0, 1, 0, np.nan]),
    )
    found = [choose_threshold(predicted, true, wanted) for wanted in (None, 0.5, 0.76)]
    assert found == pytest.approx([0.6, 0.75, 0.2])


def test_the_margin_is_the_conformal_rank_and_needs_nine_patients():
    assert conformal_margin(-np.arange(1.0, 20), np.arange(19)) == 18
    assert conformal_margin(np.arange(1.0, 10), np.arange(9)) == 9
    assert conformal_margin(np.arange(1.0, 9), np.arange(8)) is None
    val = cases(Regression(("y",)), np.ones((12, 1)), np.c_[0.0:12], groups=list("abc") * 4)
    assert Calibration.fit(val).margins == [None]


@pytest.mark.parametrize("patients", [9, 12, 25])
def test_a_prediction_interval_holds_a_new_patients_case(patients):
    """The errors are standard normal, so a margin's coverage has a closed form."""
    random, margins = np.random.default_rng(0), []
    for _ in range(500):
        patient = np.repeat(np.arange(patients), random.integers(1, 7, patients))
        errors = 0.96 * random.normal(size=patients)[patient] + 0.28 * random.normal(size=len(patient))
        margins.append(conformal_margin(errors, patient))
    assert 0.9 <= np.mean(2 * stats.norm.cdf(margins) - 1) < 0.95


@pytest.mark.parametrize("task", [CLASSES, FINDINGS])
def test_brier_scores_and_operating_points_agree_with_scikit_learn(task, tmp_path):
    raw, chosen = overconfident(task, 400, 3), Calibration(3.0, None, [0.3, 0.5, None])
    test = chosen.apply(replace(at(raw)(3), extras={"uncalibrated": raw.predicted}), task)
    record = evaluated(test, tmp_path, decisions=chosen, report=True)
    for stage, own in (("before", raw), ("after", test)):
        pair = (
            (own.true.argmax(1), own.predicted)
            if task is CLASSES
            else (own.true.ravel(), own.predicted.ravel())
        )
        assert record["calibration"][stage]["brier"]["value"] == pytest.approx(
            metrics.brier_score_loss(*pair)
        )
    assert (
        record["calibration"]["after"]["ece"]["value"] < record["calibration"]["before"]["ece"]["value"] / 2
    )
    pair = test.true[:, 0], test.predicted[:, 0] >= 0.3
    assert values(record["operating_points"]["a"]) == pytest.approx(
        {
            "sensitivity": metrics.recall_score(*pair),
            "specificity": metrics.recall_score(*pair, pos_label=0),
            "ppv": metrics.precision_score(*pair),
            "npv": metrics.precision_score(*pair, pos_label=0),
        }
    )
    assert list(record["operating_points"]) == ["a", "b"]
    assert "Reliability" in (tmp_path / "report.html").read_text()
    np.testing.assert_array_equal(
        read_predictions(tmp_path / "predictions.csv").extras["positive"], test.extras["positive"]
    )


def test_the_calibration_error_is_the_mean_gap_of_the_bins(tmp_path):
    stated, happened = [0.85] * 4 + [0.25] * 6, [1.0, 1, 0, 0, 1, 0, 0, 0, 0, 0]
    record = evaluated(cases(Multilabel(("a",)), np.c_[stated], np.c_[happened]), tmp_path)
    assert record["calibration"]["before"]["ece"]["value"] == pytest.approx(0.4 * 0.35 + 0.6 * (0.25 - 1 / 6))


def test_a_perfect_sensitivity_is_as_uncertain_as_its_few_patients(tmp_path):
    task, true = Multilabel(("a",)), np.c_[[1.0] * 8 + [0] * 8]
    test = Calibration(thresholds=[0.5]).apply(cases(task, true, true, groups=list("aabbccddefghijkl")), task)
    low, high = evaluated(test, tmp_path)["operating_points"]["a"]["sensitivity"]["ci95"]
    assert (low, high) == pytest.approx((4 / (4 + stats.norm.ppf(0.975) ** 2), 1))


def test_agreement_and_coverage_of_normal_errors(tmp_path):
    random, task = np.random.default_rng(0), Regression(("ml",))
    true = random.uniform(50, 250, (2, 3000, 1))
    val, test = (cases(task, each + random.normal(3, 10, each.shape), each) for each in true)
    found = values(
        evaluated(Calibration.fit(val).apply(test, task), tmp_path, report=True)["agreement"]["ml"]
    )
    errors = test.predicted - test.true
    assert found["bias"] == pytest.approx(errors.mean())
    assert found["upper_limit"] == pytest.approx(errors.mean() + 1.96 * errors.std(ddof=1))
    assert found["lower_limit"] == pytest.approx(3 - 19.6, abs=1)
    assert found["coverage"] == pytest.approx(0.9, abs=0.02)


def test_subgroups_join_spellings_and_cut_numbers_into_quarters():
    assert find_subgroups("sex", ["F", "m", "f", "", "M"]) == {"F": [0, 2], "m": [1, 4], "(unknown)": [3]}
    assert find_subgroups("mm", ["10", "5", "5.0"]) == {"5": [1, 2], "10": [0]}
    ages = find_subgroups("age", list(map(str, range(20, 40))))
    assert {name: len(rows) for name, rows in ages.items()} == dict.fromkeys(
        ["20 to 24", "25 to 29", "30 to 34", "35 to 39"], 5
    )


def test_a_spreadsheets_error_is_a_missing_number_and_is_named():
    found = find_subgroups("bmi", [*map(str, range(20, 40)), "#DIV/0!", ""])
    assert list(found) == ["20 to 24", "25 to 29", "30 to 34", "35 to 39", "(unknown, or #DIV/0!)"]
    assert found["(unknown, or #DIV/0!)"] == [20, 21]
    assert len(find_subgroups("site", list("123456789ABCDEFGHIJ"))) == 19
    assert find_subgroups("site", ["", "NA"]) == {"(unknown)": [0, 1]}
    assert list(find_subgroups("stage", ["2", "#REF!", "2b"])) == ["2", "2b", "(unknown, or #REF!)"]


def test_each_subgroup_has_its_own_score_and_a_small_one_is_marked(tmp_path):
    test = overconfident(FINDINGS, 100, 1)
    sites = {"site": find_subgroups("site", ["x"] * 80 + ["<y>"] * 20)}
    found = evaluated(test, tmp_path, subgroups=sites, metric="auroc", report=True)["subgroups"]
    expected = metrics.roc_auc_score(test.true[80:], test.predicted[80:])
    assert found["site: <y>"]["auroc"]["value"] == pytest.approx(expected)
    assert [row["remark"] for row in found.values()] == ["small", ""]
    assert "<y>" not in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("task", [CLASSES, FINDINGS, Regression(("a", "b", "c"))])
def test_a_model_that_learned_nothing_is_called_so(task, tmp_path):
    good = replace(overconfident(CLASSES if task is CLASSES else FINDINGS, 300, 1), task=task)
    assert not evaluated(good, tmp_path)["warnings"]
    stuck = np.array([0.5, 0.3, 0.2]) + 1e-4 * np.random.default_rng(1).normal(size=(300, 3))
    warnings = " ".join(evaluated(replace(good, predicted=stuck), tmp_path)["warnings"])
    assert "the same answer" in warnings
    assert "the trivial predictor" in warnings
