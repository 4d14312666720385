from collections import Counter, defaultdict
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from afpe_monai.analysis.bootstrap import bootstrap
from afpe_monai.analysis.comparison import holm, over_cases, over_resamples
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.tasks import build_task
from tests.analysis.examples import example


def estimate(runs, metric, resamples):
    return [bootstrap(run, resamples=resamples)[metric] for run in runs]


def p_value(a, b, units, test="paired"):
    return (over_resamples(a, b) if test == "paper" else over_cases([a], [b], units, "r2")).p


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.7, np.nan, 0.01]) == pytest.approx([1, np.nan, 0.03], nan_ok=True)
    assert holm([]) == []


def test_on_a_mean_the_default_is_students_paired_test_with_a_third_of_its_freedom():
    runs = [example("regression", 25, ["y"], noise=noise, seed=seed) for seed, noise in enumerate([1, 1.6])]
    expected = 2 * stats.t.sf(
        abs(stats.ttest_rel(*(np.abs(run.predicted - run.true)[:, 0] for run in runs)).statistic), 24 / 3
    )
    assert p_value(*estimate(runs, "mae", 50_000), 25) == pytest.approx(expected, rel=0.05)


def test_the_papers_test_is_students_over_resamples():
    runs = estimate([example("regression", seed=seed) for seed in (0, 1)], "r2", 50)
    assert p_value(*runs, 120, "paper") == pytest.approx(
        stats.ttest_rel(runs[0].replicates, runs[1].replicates).pvalue
    )


@pytest.mark.parametrize("test", ["paired", "paper"])
def test_identical_runs_do_not_differ(test):
    assert p_value(*estimate([example("multiclass")] * 2, "auroc", 20), 120, test) == 1


def test_a_clear_difference_survives_many_pairs():
    runs = [example("regression", noise=3 if seed == 0 else 1, seed=seed) for seed in range(12)]
    raw = [p_value(a, b, 120) for a, b in combinations(estimate(runs, "mae", 100), 2)]
    assert max(holm(raw)[:11]) < 0.05


def equally_good_runs(kind, patients, random):
    """Two models with the same skill, whose errors are shared in part by a patient's three images."""
    patient = np.repeat(np.arange(patients), 3)
    true = random.normal(size=(patients, 1))[patient]
    true = true if kind == "regression" else (true > 0.5).astype(float)
    ids, groups = list(map(str, range(len(patient)))), list(map(str, patient))
    for _ in range(2):
        predicted = true + random.normal(0, 0.6, (patients, 1))[patient] + random.normal(0, 0.3, true.shape)
        predicted = predicted if kind == "regression" else expit(predicted)
        yield Predictions(build_task(kind, ("y",)), ids, predicted, true, groups)


def false_positive_rates(kind, metrics, patients, experiments=500):
    random, found = np.random.default_rng(0), defaultdict(Counter)
    for seed in range(1, experiments + 1):
        runs = list(equally_good_runs(kind, patients, random))
        grouped = [bootstrap(run, resamples=200, seed=seed) for run in runs]
        ungrouped = [bootstrap(replace(run, groups=None), resamples=200, seed=seed) for run in runs]
        for metric in metrics:
            for method, (a, b), units, test in [
                ("default", grouped, patients, "paired"),
                ("groups ignored", ungrouped, 3 * patients, "paired"),
                ("paper", grouped, patients, "paper"),
            ]:
                found[metric][method] += p_value(a[metric], b[metric], units, test) < 0.05
    return {
        metric: {method: count / experiments for method, count in found[metric].items()} for metric in metrics
    }


# The bounds lie three binomial deviations from 5%. With few patients the test may be too cautious.
@pytest.mark.parametrize(("patients", "lowest"), [(200, 0.02), (30, 0)])
@pytest.mark.parametrize(
    ("kind", "metrics"), [("regression", ["r2", "mae"]), ("multilabel", ["auroc", "auprc"])]
)
@pytest.mark.slow
def test_false_positive_rate(kind, metrics, patients, lowest):
    for metric, rates in false_positive_rates(kind, metrics, patients).items():
        print(f"\n{patients} patients, {metric}: {rates}")
        assert lowest <= rates["default"] <= 0.08
        assert 0.08 < rates["groups ignored"] < rates["paper"]
