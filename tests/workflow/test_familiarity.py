"""The statistics behind the flag `unfamiliar`."""

import numpy as np
import pytest

from afpe_monai.bundle.familiarity import Appearance, Familiarity


def cases(features, size=np.nan, spacing=np.nan, input_spacing=None):
    lengths = (size, spacing, spacing if input_spacing is None else input_spacing)
    return Appearance(features, *(np.full((*features.shape[:-1], 3), each, float) for each in lengths))


def test_the_distance_is_from_the_leading_half_of_the_directions_that_vary():
    steps = np.diag([9.0, 7, 2, 1, 0, 0, 0, 0])
    train = np.concatenate([steps, -steps]) + 5
    fitted = Familiarity.fit(cases(train), cases(train))
    assert fitted.distance(np.array([80, -60, 3, 4, 12, 0, 0, 0]) + 5) == pytest.approx(13)


@pytest.mark.parametrize(("count", "beyond"), [(1, 0), (10, 0), (65, 0), (66, 1), (161, 3)])
def test_the_threshold_is_a_rank_among_the_validation_cases(count, beyond):
    train, val = np.split(np.random.default_rng(0).normal(size=(40 + count, 5)), [40])
    fitted = Familiarity.fit(cases(train), cases(val))
    assert sum(bool(fitted.judge(cases(row))) for row in val) == beyond
    assert fitted.false_alarm_rate == pytest.approx((beyond + 1) / (count + 1))


def test_ten_validation_cases_give_one_false_alarm_in_eleven_with_few_cases_and_many_features():
    random, alarms, found = np.random.default_rng(0), [], []
    for _ in range(80):
        train, val, new = np.split(random.normal(size=(90, 300)) / np.arange(1, 301) ** 0.5, [30, 40])
        fitted = Familiarity.fit(cases(train), cases(val))
        alarms.append(fitted.distance(new) > fitted.threshold)
        found.append(fitted.distance(new + 0.2) > fitted.threshold)
    assert np.mean(alarms) == pytest.approx(1 / 11, abs=0.03)
    assert np.mean(found) > 0.95


def test_two_cases_leave_the_distance_from_their_mean():
    train, val = np.split(np.random.default_rng(0).normal(size=(4, 50_000)), 2)
    fitted = Familiarity.fit(cases(train), cases(val))
    assert fitted.distance(val) == pytest.approx(np.linalg.norm(val - train.mean(axis=0), axis=1))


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
    fitted = Familiarity.fit(cases(features, *trained), cases(features))
    verdict = fitted.judge(cases(features.mean(axis=0), size, spacing))
    assert verdict.startswith(reason)
    assert bool(verdict) == bool(reason)
