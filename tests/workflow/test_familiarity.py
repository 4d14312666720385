"""The statistics behind the flag `unfamiliar`."""

import numpy as np
import pytest
from sklearn.covariance import LedoitWolf

from afpe_monai.bundle.ood import CaseStatistics, OODDetector


def cases(features, size=np.nan, spacing=np.nan, input_spacing=None):
    lengths = (size, spacing, spacing if input_spacing is None else input_spacing)
    return CaseStatistics(features, *(np.full((*features.shape[:-1], 3), each, float) for each in lengths))


@pytest.mark.parametrize(("count", "width"), [(200, 8), (30, 300)])
def test_the_distance_is_scikit_learns_mahalanobis(count, width):
    train, new = np.split(
        np.random.default_rng(0).normal(size=(count + 5, width)) / np.arange(1, width + 1), [count]
    )
    fitted = OODDetector.fit(cases(train), cases(train))
    assert fitted.distance(new) == pytest.approx(LedoitWolf().fit(train).mahalanobis(new) ** 0.5, rel=1e-4)


@pytest.mark.parametrize(("count", "beyond"), [(1, 0), (10, 0), (65, 0), (66, 1), (161, 3)])
def test_the_threshold_is_a_rank_among_the_validation_cases(count, beyond):
    train, val = np.split(np.random.default_rng(0).normal(size=(40 + count, 5)), [40])
    fitted = OODDetector.fit(cases(train), cases(val))
    assert sum(bool(fitted.explain(cases(row))) for row in val) == beyond
    assert fitted.false_alarm_rate == pytest.approx((beyond + 1) / (count + 1))


def test_ten_validation_cases_give_one_false_alarm_in_eleven_with_few_cases_and_many_features():
    random, alarms, found = np.random.default_rng(0), [], []
    for _ in range(80):
        train, val, new = np.split(random.normal(size=(90, 300)) / np.arange(1, 301) ** 0.5, [30, 40])
        fitted = OODDetector.fit(cases(train), cases(val))
        alarms.append(fitted.distance(new) > fitted.threshold)
        found.append(fitted.distance(new + 0.2) > fitted.threshold)
    assert np.mean(alarms) == pytest.approx(1 / 11, abs=0.03)
    assert np.mean(found) > 0.95


def test_two_cases_give_finite_distances():
    train, val = np.split(np.random.default_rng(0).normal(size=(4, 2000)), 2)
    assert np.isfinite(OODDetector.fit(cases(train), cases(val)).distance(val)).all()


@pytest.mark.parametrize(
    ("trained", "size", "spacing", "reason"),
    [
        ((100, 1), 200, 3, ""),
        ((100, 1), (100, 100, 210), 1, "its size is 100 × 100 × 210"),
        ((100, 1), 45, 1, "its size is 45"),
        ((100, 1), 100, (1, 1, 4), "its spacing is 1 × 1 × 4"),
        ((100, 1), 100, 0.3, "its spacing is 0.3"),
        ((100, 1, (1, 1, 4)), 100, (1, 1, 5), ""),
        ((100, 1), np.nan, np.nan, ""),
        ((np.nan, np.nan), 900, 9, ""),
    ],
)
def test_far_sizes_and_spacings_count_where_both_are_stated(trained, size, spacing, reason):
    features = np.random.default_rng(0).normal(size=(20, 4))
    fitted = OODDetector.fit(cases(features, *trained), cases(features))
    verdict = fitted.explain(cases(features.mean(axis=0), size, spacing))
    assert verdict.startswith(reason)
    assert bool(verdict) == bool(reason)
