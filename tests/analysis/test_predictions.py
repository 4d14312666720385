from dataclasses import replace

import numpy as np
import pytest

from afpe_monai.analysis.predictions import Predictions, read_predictions
from afpe_monai.errors import InputError
from afpe_monai.tasks import Multiclass, Multilabel
from tests.analysis.examples import KINDS, example


def read(tmp_path, text):
    (tmp_path / "p.csv").write_text(text, encoding="utf-8")
    return read_predictions(tmp_path / "p.csv")


def test_layout(tmp_path):
    predicted, true = np.float32([[0.1, 0.9], [0.25, 0.5]]), np.float32([[0, 1], [np.nan, 0]])
    Predictions(Multilabel(("a", "b")), ["x", "y"], predicted, true, ["p", "q"], True).write(
        tmp_path / "p.csv"
    )
    assert (tmp_path / "p.csv").read_text().splitlines() == [
        "id,group,pred_a,pred_b,true_a,true_b,synthetic",
        "x,p,0.1,0.9,0,1,yes",
        "y,q,0.25,0.5,,0,yes",
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("labelled", [True, False])
def test_round_trip(tmp_path, kind, labelled):
    run = example(kind, 20, ["No Finding", "=1+1", "a, ß"], groups=["007", ""] * 10, synthetic=labelled)
    run.true[3], run.predicted[4, 0], run.predicted[5, 1] = np.nan, np.nan, -np.inf
    run = run if labelled else replace(run, true=None)
    run.write(tmp_path / "p.csv")
    back = read_predictions(tmp_path / "p.csv")
    assert (back.task, back.ids, back.groups, back.synthetic) == (run.task, run.ids, run.groups, labelled)
    np.testing.assert_array_equal(back.predicted, run.predicted)
    np.testing.assert_array_equal(back.true, run.true)


def test_a_file_from_a_german_spreadsheet(tmp_path):
    run = read(tmp_path, "\ufeffID;True_b;True_a;Pred_a;Pred_b;Group\r\n1;0;1;0,67;0,34;NA\r\n")
    assert (run.task, run.groups) == (Multiclass(("a", "b")), None)
    assert (run.predicted.tolist(), run.true.tolist()) == ([[0.67, 0.34]], [[1, 0]])


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("id,pred_ef,true_ef\n1,0.55,0.61\n", "regression"),
        ("id,pred_a,true_a\n1,1.0,1\n", "multilabel"),
        ("id,pred_a,pred_b,true_a,true_b\n1,0.9,0.8,1,0\n", "multilabel"),
        ("id,pred_a,pred_b,true_a,true_b\n1,0.5,0.5,1,1\n", "multilabel"),
    ],
)
def test_kind(tmp_path, text, kind):
    assert read(tmp_path, text).task.kind == kind


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,score\n1,2\n", "no column pred_NAME"),
        ("id,pred_a\n", "no cases"),
        ("id,pred_a,true_b\n1,2,3\n", "both pred_a and true_a"),
        ("id,pred_a,true_a\n1,-2.5,0\n2,3.1,1\n", "must be probabilities"),
        ("id,pred_a,true_a\n1,0.2,-1\n2,0.7,1\n", "true values of -1"),
        ("id,pred_a,true_a\n1,2,inf\n", "infinite true value"),
        ("id,pred_a\n1,high\n", "line 2"),
    ],
)
def test_refusals(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


CLASSES = "id,pred_a,true_a\n1,0.1,0\n2,0.4,1\n3,0.5,0\n4,0.8,1\n"
MEASUREMENTS = "id,pred_a,true_a\n1,10,12\n2,20,18\n3,30,33\n4,40,37\n"


@pytest.mark.parametrize(
    ("text", "summary"),
    [
        (CLASSES, "Total,1.8,2"),
        (CLASSES, "Mean:,45%,"),
        (CLASSES, "Summe,1.8,2"),
        (CLASSES, "Moyenne,0.45,0.5"),
        (MEASUREMENTS, "Summe,100,100"),
        (MEASUREMENTS, ",25,25"),
    ],
)
def test_a_row_that_sums_up_is_named_and_left_out(tmp_path, caplog, text, summary):
    run = read(tmp_path, text + summary)
    assert (run.ids, run.predicted.shape) == (["1", "2", "3", "4"], (4, 1))
    assert run.task.kind == ("multilabel" if text == CLASSES else "regression")
    assert f"line 6: the row {summary.split(',')[0]!r} is left out" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        MEASUREMENTS + "5,25,25",
        MEASUREMENTS + "Totalis,100,100",
        "id,pred_a,true_a\n1,1,1\n2,2,2\n3,3,3",
        "id,pred_a,true_a\n1,0.1,0\n2,0.1,1\n3,0.1,0\n4,0.1,0\n5,0.4,1",
    ],
)
def test_a_case_that_happens_to_equal_a_total_or_mean_stays(tmp_path, text):
    assert len(read(tmp_path, text).ids) == text.count("\n")


def test_arrays_that_would_score_wrongly_are_refused():
    run = example("multilabel")
    with pytest.raises(ValueError, match="shape"):
        replace(run, true=run.true[:, :1])
    with pytest.raises(InputError, match="0, 1 or unknown"):
        replace(run, true=run.true / 2)
