from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from afpe_monai.analysis.evaluation import write_evaluation
from afpe_monai.files import read_json
from tests.analysis.examples import KINDS, example

HISTORY = [
    {"epoch": 1, "loss": 0.9, "scale_0": 0.5},
    {"epoch": 2, "loss": 0.4, "scale_0": 0.6, "val_r2": 0.1},
]


def evaluate(run, folder, **options):
    summary = write_evaluation(run, folder, {"split": "test"}, seed=3, resamples=50, **options)
    return summary, read_json(folder / "metrics.json")


def test_metrics_file(tmp_path):
    run = example("multilabel", groups=[str(i // 2) for i in range(120)])
    run.true[:, 0], run.true[:5, 1] = 0, np.nan
    summary, record = evaluate(run, tmp_path, report=False)

    assert sorted(path.name for path in tmp_path.iterdir()) == ["metrics.json", "predictions.csv"]
    expected = {"format_version": 1, "split": "test", "cases": 120, "groups": 60, "seed": 3, "resamples": 50}
    expected |= {"synthetic": False, "unknown_labels": 5, "left_out": ["a"]}
    assert {key: record[key] for key in expected} == expected
    guesses = [
        average_precision_score(true, np.zeros(len(true))) for true in (run.true[5:, 1], run.true[:, 2])
    ]
    assert record["prevalence_auprc"] == pytest.approx(np.mean(guesses))
    assert record["metrics"]["auprc_a"] == {"value": None, "mean": None, "std": None, "ci95": [None, None]}
    auprc = record["metrics"]["auprc_c"]
    assert auprc["value"] == pytest.approx(average_precision_score(run.true[:, 2], run.predicted[:, 2]))
    assert auprc["ci95"][0] < auprc["value"] < auprc["ci95"][1]
    assert "no positive or no negative case): a." in summary
    assert "SYNTHETIC" not in summary


@pytest.mark.parametrize(
    ("kind", "titles"),
    [
        ("multiclass", ["Confusion matrix", "ROC curves"]),
        ("multilabel", ["Precision-recall curves"]),
        ("regression", ["Predicted against true"]),
    ],
)
def test_report_of_each_kind(tmp_path, kind, titles):
    run = example(kind, outputs=[r"$\nonsense{$", "<b>肝臓</b>"], synthetic=True)
    summary, record = evaluate(run, tmp_path, history=HISTORY)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(f'<img alt="{title}"' in page for title in [*titles, "Learning curves"])
    assert "<b>" not in page
    assert summary.startswith("SYNTHETIC")
    assert "SYNTHETIC" in page
    assert record["synthetic"] is True


@pytest.mark.parametrize("kind", KINDS)
def test_a_diverged_network_is_reported_without_scores(tmp_path, kind):
    run = example(kind)
    run.predicted[0] = np.nan
    summary, record = evaluate(run, tmp_path)
    assert all(metric["value"] is None for metric in record["metrics"].values())
    assert "NaN or infinite for 1 of the cases" in summary


@pytest.mark.parametrize("kind", KINDS)
def test_one_case_has_no_interval(tmp_path, kind):
    summary, record = evaluate(example(kind, 1), tmp_path)
    assert all(metric["ci95"] == [None, None] for metric in record["metrics"].values())
    assert "Too few cases (1)" in summary


@pytest.mark.parametrize("kind", KINDS)
def test_labels_that_are_all_unknown_give_no_scores(tmp_path, kind):
    _, record = evaluate(replace(example(kind), true=np.full((120, 3), np.nan)), tmp_path)
    assert all(metric["value"] is None for metric in record["metrics"].values())
