from dataclasses import replace

import numpy as np
import pytest

from afpe_monai.analysis import bootstrap as module
from afpe_monai.analysis.bootstrap import bootstrap
from afpe_monai.errors import InputError
from tests.analysis.examples import example


def take(run, rows, **fields):
    fields = {"ids": [run.ids[row] for row in rows], **fields}
    return replace(run, predicted=run.predicted[rows], true=run.true[rows], **fields)


def test_the_spread_of_a_mean_is_its_standard_error():
    run = example("regression", 400, ["ef"])
    errors = np.abs(run.predicted - run.true)
    standard_error = errors.std() / 20
    mae = bootstrap(run, resamples=4000)["mae"]
    assert mae.std == pytest.approx(standard_error, rel=0.05)
    assert mae.mean == pytest.approx(errors.mean(), abs=0.1 * standard_error)
    expected = errors.mean() + np.array([-1.96, 1.96]) * standard_error
    assert mae.ci95 == pytest.approx(expected, abs=0.2 * standard_error)


def test_copies_of_a_patient_add_no_certainty():
    run = example("multilabel")
    rows, ids = np.repeat(np.arange(120), 4), [str(i) for i in range(480)]
    grouped = take(run, rows, ids=ids, groups=[run.ids[row] for row in rows])
    once = bootstrap(run)["auroc"]
    np.testing.assert_allclose(bootstrap(grouped)["auroc"].replicates, once.replicates)
    assert bootstrap(replace(grouped, groups=None))["auroc"].std == pytest.approx(once.std / 2, rel=0.15)


def test_cases_without_a_group_stand_alone():
    run = example("regression", groups=["0002", "0002"] + [""] * 118)
    assert module.count_patients(run) == 119


def test_resamples_follow_the_seed_and_not_the_row_order_or_batch_size(monkeypatch):
    run = example("multiclass")
    expected = bootstrap(run, resamples=20, seed=5)["auroc"].replicates
    assert not np.allclose(bootstrap(run, resamples=20, seed=6)["auroc"].replicates, expected)
    monkeypatch.setattr(module, "WEIGHTS_PER_BATCH", 7 * 120)
    backwards = take(run, np.arange(120)[::-1])
    np.testing.assert_allclose(bootstrap(backwards, resamples=20, seed=5)["auroc"].replicates, expected)


def test_resamples_that_miss_a_rare_class_do_not_count_for_it():
    run = example("multilabel")
    run.true[:, 0] = np.arange(120) == 0
    estimates = bootstrap(run)
    assert len(estimates["auroc_a"].defined) / 1000 == pytest.approx(1 - np.exp(-1), abs=0.05)
    assert len(estimates["auroc"].defined) == 1000


@pytest.mark.parametrize(
    "options", [{"resamples": 1}, {"resamples": 10**9}, {"resamples": "9"}, {"seed": -1}]
)
def test_bad_settings(options):
    with pytest.raises(InputError, match="whole number"):
        bootstrap(example("regression"), **options)
