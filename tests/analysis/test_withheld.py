"""A case that was given no number: a row of NaN, with the reason as its note."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import mean_absolute_error, roc_auc_score

from afpe_monai.analysis import compare
from afpe_monai.analysis.calibration import Calibration
from afpe_monai.analysis.evaluation import write_evaluation
from afpe_monai.analysis.predictions import join_predictions, read_predictions, score
from afpe_monai.files import read_json
from afpe_monai.tables import read_table
from tests.analysis.examples import KINDS, example

REASON = "Its values are not in HU."


def withhold(run, rows):
    predicted = run.predicted.copy()
    predicted[rows] = np.nan
    notes = [REASON * (row in rows) for row in range(len(run.ids))]
    return replace(run, predicted=predicted, facts={"note": notes})


@pytest.mark.parametrize("kind", KINDS)
def test_scores_leave_it_out_and_say_so(tmp_path, kind):
    run = withhold(example(kind), range(7))
    metric, oracle = ("mae", mean_absolute_error) if kind == "regression" else ("auroc", roc_auc_score)
    halves = {"half": {"first": range(60), "second": range(60, 120)}}
    options = {"metric": metric, "subgroups": halves, "report": kind == "regression"}
    summary = write_evaluation(run, tmp_path, {}, seed=0, resamples=20, **options)
    record, expected = read_json(tmp_path / "metrics.json"), oracle(run.true[7:], run.predicted[7:])

    assert [score(run)[metric], record["metrics"][metric]["value"]] == pytest.approx([expected] * 2)
    first = record["subgroups"]["half: first"][metric]["value"]
    assert first == pytest.approx(oracle(run.true[7:60], run.predicted[7:60]))
    assert (record["cases"], record["unknown_labels"]) == (113, 0)
    assert record["no_prediction"] == {"cases": 7, "reasons": {REASON: 7}}
    for text in [summary, *(page.read_text() for page in tmp_path.glob("*.html"))]:
        assert "7 of 120 cases got no number, and are left out of the scores: Its values are not" in text


@pytest.mark.parametrize("kind", KINDS)
def test_without_any_number_there_is_no_score(tmp_path, kind):
    summary = write_evaluation(withhold(example(kind, 4), range(4)), tmp_path, {}, seed=0, resamples=20)
    assert "4 of 4 cases got no number" in summary
    assert {each["value"] for each in read_json(tmp_path / "metrics.json")["metrics"].values()} == {None}


@pytest.mark.parametrize("kind", KINDS)
def test_it_has_empty_cells_and_no_class(tmp_path, kind):
    run = withhold(example(kind), [119])
    run = Calibration.fit(run).apply(run, run.task)
    run.write(tmp_path / "p.csv")
    last = read_table(tmp_path / "p.csv").rows[-1].cells
    assert [name for name, cell in last.items() if cell] == ["id", "note", "true_a", "true_b", "true_c"]
    back = read_predictions(tmp_path / "p.csv")
    assert (back.task, back.describe(119), back.decided(119)) == (run.task, REASON, {})


def test_runs_are_compared_on_the_cases_that_all_answered(tmp_path):
    runs = {"a": example("regression"), "b": example("regression", seed=1)}
    for row, (name, run) in enumerate(runs.items()):
        withhold(run, [row]).write(tmp_path / f"{name}.csv")
    summary = compare(sorted(tmp_path.iterdir()), tmp_path / "out", metric="mae", resamples=20)
    found = read_json(tmp_path / "out" / "comparison.json")["runs"]
    for name, run in runs.items():
        assert found[name]["value"] == pytest.approx(mean_absolute_error(run.true[2:], run.predicted[2:]))
    assert "2 of 120 cases got no number" in summary


def test_notes_and_arrays_follow_their_cases_and_stay_out_of_the_file(tmp_path):
    run, array = example("regression", 2, ["y"]), np.ones((2, 2))
    second = replace(withhold(run, [1]), label_maps=[array, None], features=[array, None])
    joined = join_predictions([run, second]).take([3, 2, 0])
    assert joined.withheld.tolist() == [True, False, False]
    assert [each is array for each in joined.label_maps + joined.features] == [False, True, False] * 2
    joined.write(tmp_path / "p.csv")
    assert read_table(tmp_path / "p.csv").columns == ["id", "note", "pred_y", "true_y"]
