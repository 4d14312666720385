import base64
import re
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from afpe_monai.analysis.cautions import anonymize
from afpe_monai.analysis.evaluation import write_evaluation
from afpe_monai.analysis.plots import Snapshot
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.files import read_json
from afpe_monai.tables import read_table
from afpe_monai.tasks import Segmentation
from tests.analysis.examples import KINDS, example

pytestmark = pytest.mark.filterwarnings("error")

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
    assert all(each["ci95"] == [None, None] for each in record["metrics"].values())
    assert "Too few cases (1)" in summary


@pytest.mark.parametrize("kind", KINDS)
def test_labels_that_are_all_unknown_give_no_scores(tmp_path, kind):
    _, record = evaluate(replace(example(kind), true=np.full((120, 3), np.nan)), tmp_path)
    assert all(metric["value"] is None for metric in record["metrics"].values())


def segmented(structures=2):
    """Three patients, of whom the second is the worst."""
    names = ["Adler", "Brandt", "Celik"]
    dice = np.tile([[0.9], [0.5], [0.7]], structures)
    measures = {"dice": dice, "surfacedice": dice - 0.1, "hd95": 1 / dice}
    task = Segmentation(tuple(f"organ{index}" for index in range(structures)))
    return Predictions(
        task, [f"{name}/ED.nii.gz" for name in names], 10 * dice, 9 / dice, names, measures=measures
    )


def test_a_report_has_every_caveat_and_names_no_patient(tmp_path):
    run, labels = segmented(), np.pad(np.ones((4, 4), int), 4)
    snapshots = dict.fromkeys(run.ids, Snapshot(labels, labels, labels, (12, 12)))
    summary = write_evaluation(
        replace(run, unfamiliar=["", "dark", ""], facts={"fold": run.groups}),
        tmp_path,
        {"settings": {"dataset_dir": "/data/Adler/scans"}},
        seed=0,
        resamples=20,
        cautions=["/data/Brandt/ED.nii.gz is cut off.", "Celik was trained on."],
        subgroups={"name": {"Adler": [0], "others": [1, 2]}},
        snapshots=snapshots,
    )
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    shown = re.sub(r"base64,([^\"]*)", lambda match: base64.b64decode(match[1]).decode(), page)
    tables = "".join(path.read_text(encoding="utf-8") for path in (tmp_path / "tables").iterdir())
    assert not re.search(r"Adler|Brandt|Celik|ED\.nii", shown + tables)
    assert "Worst, Dice 0.500: case 2" in shown
    key = read_table(tmp_path / "report_key.csv").rows[1].cells
    assert key == {"case": "2", "id": "Brandt/ED.nii.gz", "group": "Brandt"}
    warnings = read_json(tmp_path / "metrics.json")["warnings"]
    assert warnings[:3] == [
        "case 2 is cut off.",
        "the patient of case 3 was trained on.",
        "1 of the cases are unfamiliar to the model. The scores include them.",
    ]
    assert all(each in page and each in summary for each in warnings)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("See C:\\in\\Ann Lee\\a.nii.", "See X."),
        ("a.nii, not data.nii", "X, not data.nii"),
        ("(/in/4711/b.nii) has 7 of 0.4711", "(X) has 7 of 0.4711"),
        ("Cannot read /in/Bo/c.nii: 1/2 and/or mm/s", "Cannot read a file: 1/2 and/or mm/s"),
    ],
)
def test_ids_leave_a_text_and_numbers_stay(text, expected):
    assert anonymize(text, dict.fromkeys(["Ann Lee\\a.nii", "4711", "7"], "X")) == expected


def test_the_summary_has_each_structures_scores(tmp_path):
    lines = [line.split() for line in evaluate(segmented(), tmp_path, report=False)[0].splitlines()]
    start = lines.index(["structure", "dice", "surfacedice", "hd95", "mae"])
    assert [line[:3] for line in lines[start + 1 : start + 3]] == [
        [f"organ{i}", "0.7000", "0.6000"] for i in (0, 1)
    ]


@pytest.mark.parametrize(
    ("groups", "said"),
    [
        (None, "120 cases, .* Intervals count cases\\."),
        (list(map(str, range(60))) * 2, "of 60 patients, .* Intervals count patients\\."),
        (["a", "a"] + [""] * 118, "120 cases, .* count patients, or cases where none was known"),
    ],
)
def test_the_methods_say_what_was_counted(tmp_path, groups, said):
    assert re.search(
        said, evaluate(example("regression", groups=groups), tmp_path, report=False)[1]["methods"]
    )


def test_many_structures_are_spread_over_figures_of_a_bounded_size(tmp_path, monkeypatch):
    sections = []
    monkeypatch.setattr(
        "afpe_monai.analysis.evaluation.write_report", lambda *given, **_: sections.extend(given[2])
    )
    evaluate(segmented(17), tmp_path)
    assert [len(each.figure.axes) for each in sections if hasattr(each, "figure")] == [15, 2, 15, 2]
