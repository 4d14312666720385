"""Every interval of a report, against SciPy and in simulations with a known truth."""

from collections import defaultdict

import numpy as np
import pytest
from scipy import special, stats

from afpe_monai.analysis import clinical
from afpe_monai.analysis.bootstrap import Resampler, bootstrap, count_patients, wilson_interval
from afpe_monai.analysis.comparison import over_cases
from afpe_monai.analysis.predictions import Predictions, score
from afpe_monai.tasks import Multiclass, Multilabel, Regression, Segmentation

LEAST_COVERAGE = 0.92


@pytest.mark.parametrize("right", [0, 7, 19, 20])
def test_wilsons_interval_is_scipys(right):
    expected = stats.binomtest(right, 20).proportion_ci(method="wilson")
    assert wilson_interval(right / 20, 20) == pytest.approx(tuple(expected))


def ranking(positives, negatives):
    true = np.c_[np.repeat([1.0, 0], [len(positives), len(negatives)])]
    predicted = np.c_[special.expit([*positives, *negatives])]
    return Predictions(Multilabel(("a",)), list(map(str, range(len(true)))), predicted, true)


def test_the_interval_of_a_high_auroc_from_few_positives_covers_it():
    random, shift = np.random.default_rng(0), np.sqrt(2) * stats.norm.ppf(0.95)
    runs = (ranking(random.normal(shift, 1, 10), random.normal(0, 1, 20)) for _ in range(300))
    low, high = np.transpose([bootstrap(run, resamples=100)["auroc"].ci95 for run in runs])
    assert np.mean((low <= 0.95) & (high >= 0.95)) >= LEAST_COVERAGE
    assert np.median(low) > 0.7


def test_a_perfect_ranking_has_the_highest_lower_bound():
    runs = (ranking([0.5 - lost, *range(1, 10)], -np.arange(20)) for lost in (0, 1, 5))
    lows = [bootstrap(run)["auroc"].ci95[0] for run in runs]
    assert 0.95 > lows[0] >= lows[1] >= lows[2]


def test_too_few_patients_give_no_interval():
    assert np.isnan(bootstrap(ranking([0, 1, 2, 3], np.arange(-50, 2)))["auroc"].ci95).all()
    assert np.isnan(bootstrap(simulate("regression", 9, 4, np.random.default_rng(0)))["mae"].ci95).all()


@pytest.mark.parametrize("each", [4, 10])
def test_two_classes_of_one_size_have_the_interval_of_one_finding(each):
    finding = ranking(np.arange(each) - 1.5, -np.arange(each))
    predicted, true = (np.c_[1 - own, own] for own in (finding.predicted, finding.true))
    classes = Predictions(Multiclass(("no", "yes")), finding.ids, predicted, true)
    assert bootstrap(classes)["auroc"].ci95 == pytest.approx(bootstrap(finding)["auroc"].ci95, nan_ok=True)


def simulate(kind, patients, each, random):
    """`each` cases for every patient, who share their truth and most of their error."""
    patient = np.repeat(np.arange(patients), each)
    ids, groups = list(map(str, range(len(patient)))), list(map(str, patient))

    def normal(outputs):
        return 0.8 * random.normal(size=(patients, outputs))[patient] + 0.6 * random.normal(
            size=(len(ids), outputs)
        )

    if kind == "regression":
        true = random.normal(50, 10, (patients, 1))[patient]
        return Predictions(Regression(("a",)), ids, true + 1 + 5 * normal(1), true, groups)
    if kind == "segmentation":
        true, bad = np.full((len(ids), 2), 50.0), normal(2)
        measures = {
            "dice": special.expit(2 - 0.7 * bad),
            "surfacedice": special.expit(2.5 - bad),
            "hd95": np.exp(1 + 0.7 * bad),
        }
        return Predictions(
            Segmentation(("a", "b")), ids, true + 5 * normal(2), true, groups, measures=measures
        )
    if kind == "multiclass":
        true = np.eye(3)[random.integers(3, size=patients)][patient]
        return Predictions(
            Multiclass(tuple("abc")), ids, special.softmax(2 * true + normal(3), axis=1), true, groups
        )
    true = 1.0 * (random.random((patients, 3)) < [0.15, 0.3, 0.5])[patient]
    return Predictions(Multilabel(tuple("abc")), ids, special.expit(1.5 * true - 1 + normal(3)), true, groups)


def estimates(run, resamples):
    found, resample = bootstrap(run, resamples=resamples), Resampler(run, resamples, 0)
    if not run.task.gives_probabilities:
        return found | clinical.agreement(run.predicted[:, 0] - run.true[:, 0], resample)
    found["sensitivity"] = resample.share(np.where(run.true[:, 0] == 1, run.predicted[:, 0] > 0.4, np.nan))
    return found | {"brier": clinical.calibration(run, run.predicted, resample)["brier"]}


@pytest.mark.slow
@pytest.mark.parametrize(("patients", "each"), [(10, 1), (15, 3), (40, 1)])
@pytest.mark.parametrize("kind", ["multiclass", "multilabel", "regression", "segmentation"])
def test_every_interval_covers_its_true_value(kind, patients, each):
    random, covered = np.random.default_rng(0), defaultdict(list)
    truth = {name: found.value for name, found in estimates(simulate(kind, 100_000, 1, random), 2).items()}
    for _ in range(600):
        for name, found in estimates(simulate(kind, patients, each, random), 200).items():
            if np.isfinite(found.ci95).all():
                covered[name].append(found.ci95[0] <= truth[name] <= found.ci95[1])
    rates = {name: round(np.mean(hits).item(), 3) for name, hits in covered.items() if len(hits) >= 200}
    print(kind, patients, rates)
    assert min(rates.values()) >= LEAST_COVERAGE


@pytest.mark.slow
@pytest.mark.parametrize("patients", [10, 40])
@pytest.mark.parametrize("kind", ["multiclass", "multilabel", "regression"])
def test_the_interval_of_a_difference_covers_it(kind, patients):
    def pair(count):
        run = simulate(kind, count, 1, random)
        other = run.predicted + random.normal(0, run.predicted.std() / 2, run.predicted.shape)
        return run, Predictions(run.task, run.ids, other, run.true, run.groups)

    random, covered = np.random.default_rng(0), defaultdict(list)
    first, second = map(score, pair(100_000))
    for _ in range(600):
        runs = pair(patients)
        a, b = (bootstrap(run, resamples=200) for run in runs)
        for metric in runs[0].task.metrics:
            low, high = over_cases([a[metric]], [b[metric]], count_patients(runs[0]), metric).ci95
            if np.isfinite(low):
                covered[metric].append(low <= first[metric] - second[metric] <= high)
    rates = {name: round(np.mean(hits).item(), 3) for name, hits in covered.items() if len(hits) >= 200}
    print(kind, patients, rates)
    assert min(rates.values()) >= LEAST_COVERAGE
