import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import mean_absolute_error, roc_auc_score

from afpe_monai.analysis.comparison import compare, name_runs
from afpe_monai.analysis.evaluation import write_evaluation
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.errors import InputError
from afpe_monai.files import read_json
from afpe_monai.tasks import Multiclass, Regression
from tests.analysis.examples import example

GROUPS = [str(i // 3) for i in range(120)]


def run_compare(folder, runs, metric=None, **options):
    for name, run in runs.items():
        run.write(folder / f"{name}.csv")
    summary = compare([folder / f"{name}.csv" for name in runs], folder / "out", metric=metric, **options)
    return summary, read_json(folder / "out" / "comparison.json")


def test_comparison_file_and_summary(tmp_path):
    run = example("regression")
    same_errors_elsewhere = replace(run, predicted=run.true + (run.predicted - run.true)[::-1])
    runs = {"x": run, "y": same_errors_elsewhere, "bad": example("regression", noise=3, seed=2)}
    summary, record = run_compare(tmp_path, runs, "MAE")

    expected = {name: mean_absolute_error(run.true, run.predicted) for name, run in runs.items()}
    assert {name: run["value"] for name, run in record["runs"].items()} == pytest.approx(expected)
    assert [(pair["a"], pair["b"]) for pair in record["pairs"]] == [("x", "y"), ("x", "bad"), ("y", "bad")]
    for pair in record["pairs"]:
        assert pair["difference"] == pytest.approx(expected[pair["a"]] - expected[pair["b"]])
        assert pair["ci95"][0] < pair["difference"] < pair["ci95"][1]
    smallest = min(record["pairs"], key=lambda pair: pair["p_raw"])
    assert smallest["p"] / smallest["p_raw"] == pytest.approx(3)
    with (tmp_path / "out" / "tables" / "pairs.csv").open() as file:
        assert [row["better"] for row in csv.DictReader(file)] == ["", "x", "y"]
    assert "lower is better" in summary
    assert (record["format_version"], record["metric"], record["synthetic"]) == (1, "mae", False)


@pytest.mark.parametrize("facts", [{}, {"fold": list("01234") * 24}])
def test_the_verdict_has_the_interval_of_the_table(tmp_path, facts):
    runs = {
        name: example("regression", noise=1 + seed, seed=seed, facts=facts) for seed, name in enumerate("ab")
    }
    _, record = run_compare(tmp_path, runs, "r2", resamples=50)
    low, high = record["pairs"][0]["ci95"]
    assert f"(95% interval {low:.3g} to {high:.3g})" in record["verdict"]["sentence"]
    assert record["over"] == ("folds" if facts else "cases")


def test_cases_and_outputs_are_matched_by_name(tmp_path):
    run = example("multiclass", groups=GROUPS)
    turned = Predictions(
        Multiclass(("c", "b", "a")), run.ids[::-1], run.predicted[::-1, ::-1], run.true[::-1, ::-1]
    )
    _, record = run_compare(tmp_path, {"turned": turned, "plain": run})
    assert record["runs"]["turned"]["value"] == pytest.approx(roc_auc_score(run.true, run.predicted))
    assert (record["pairs"][0]["ci95"], record["pairs"][0]["p"], record["groups"]) == ([None, None], 1, 40)


def test_one_file_gives_the_numbers_of_its_evaluation(tmp_path):
    write_evaluation(example("multilabel", groups=GROUPS), tmp_path, {}, seed=0, report=False)
    compare([tmp_path / "predictions.csv"], tmp_path / "out")
    record = read_json(tmp_path / "out" / "comparison.json")
    assert record["runs"] == {"predictions": read_json(tmp_path / "metrics.json")["metrics"]["auprc"]}
    assert record["pairs"] == []
    with pytest.raises(InputError, match="which no comparison wrote"):
        compare([tmp_path / "predictions.csv"], tmp_path)


def test_another_report_is_kept_and_our_own_is_replaced(tmp_path):
    example("regression").write(file := tmp_path / "run.csv")
    (tmp_path / "report.html").write_text("a study's")
    with pytest.raises(InputError, match=r"already has report\.html"):
        compare([file], tmp_path)
    for metric in ("r2", "mae"):
        compare(str(file), str(tmp_path / "out"), metric=metric, resamples=20)
        assert read_json(tmp_path / "out" / "comparison.json")["metric"] == metric


def test_labels_may_differ_in_precision_and_one_phantom_run_marks_all(tmp_path):
    run = example("regression")
    other = replace(run, true=np.float32(run.true), synthetic=True)
    summary, record = run_compare(tmp_path, {"a": run, "b": other}, test="paper")
    assert summary.startswith("SYNTHETIC")
    assert "make any difference significant" in summary
    assert (record["synthetic"], record["test"]) == (True, "paper")


def test_names_are_distinct():
    files = ["r/a/predictions.csv", "r/b/test/predictions.csv", "r/c/test/predictions.csv", "r/spe.csv"]
    assert name_runs(list(map(Path, files))) == [
        "a/predictions",
        "b/test/predictions",
        "c/test/predictions",
        "spe",
    ]
    assert len(set(name_runs([Path("a.csv"), Path("a.tsv")]))) == 2


def with_cell(values, number):
    values = values.copy()
    values[7, 1] = number
    return values


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda run: {"ids": ["new", *run.ids[1:]]}, r"only in .*a.csv: '0000'\n  only in .*b.csv: 'new'"),
        (lambda run: {"ids": ["0001", *run.ids[1:]]}, r"repeats these ids:\n  '0001'"),
        (lambda run: {"task": Regression(("a", "b", "z"))}, r"same outputs:\n.*'c'\n.*'z'"),
        (lambda run: {"true": with_cell(run.true, 3)}, r"id '0007', true_b: .* against 3"),
        (lambda run: {"true": with_cell(run.true, np.nan)}, "against unknown"),
        (lambda run: {"true": None}, "b.csv has no true values"),
        (lambda run: {"predicted": with_cell(run.predicted, np.nan)}, r"b.csv has an empty.*\n  '0007'"),
        (lambda run: {"groups": ["other", *GROUPS[1:]]}, "'0000' is in group '0' in .* but in 'other'"),
    ],
)
def test_differences_between_files_are_named(tmp_path, change, message):
    run = example("regression", groups=GROUPS)
    with pytest.raises(InputError, match=message):
        run_compare(tmp_path, {"a": run, "b": replace(run, **change(run))})
    assert not (tmp_path / "out").exists()


def test_other_refusals(tmp_path):
    run = example("multiclass")
    with pytest.raises(InputError, match=r"is multiclass, but .* is multilabel"):
        run_compare(tmp_path, {"a": run, "b": replace(run, predicted=run.predicted / 2)})
    with pytest.raises(InputError, match="Unknown multiclass metric 'r2'"):
        run_compare(tmp_path, {"a": run}, "r2")
    with pytest.raises(InputError, match="Unknown test 'wilcoxon'"):
        run_compare(tmp_path, {"a": run}, test="wilcoxon")
    with pytest.raises(InputError, match="auroc is undefined"):
        run_compare(tmp_path, {"one": example("multiclass", 1)})
    for files, message in [
        ([], "at least one"),
        ([tmp_path / "a.csv"] * 2, "2 times"),
        ([tmp_path], "folder"),
    ]:
        with pytest.raises(InputError, match=message):
            compare(files, tmp_path / "out")


def published_echonet_runs(real_data):
    with (real_data / "published" / "echonet_predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    runs = {}
    for model in dict.fromkeys(row["model"] for row in rows):
        values = np.array([[row["pred"], row["y"]] for row in rows if row["model"] == model], dtype=float)
        ids = list(map(str, range(len(values))))
        name = "ifpe" if model == "fpe" else model
        runs[name] = Predictions(Regression(("ef",)), ids, values[:, :1], values[:, 1:])
    return runs


def test_the_published_echonet_predictions_give_table_1(tmp_path, real_data):
    table_1 = {"none": 0.283, "learnable": 0.334, "spe": 0.527, "ifpe": 0.547, "lfpe": 0.522, "afpe": 0.621}
    runs = published_echonet_runs(real_data)

    def p_values(record):
        return {"-".join(sorted([pair["a"], pair["b"]])): pair["p"] for pair in record["pairs"]}

    summary, record = run_compare(tmp_path, runs, "r2")
    print(summary)
    for field in ("value", "mean"):
        assert {name: run[field] for name, run in record["runs"].items()} == pytest.approx(table_1, abs=0.005)
    assert p_values(record)["afpe-ifpe"] < 0.05 < p_values(record)["ifpe-spe"]

    summary, record = run_compare(tmp_path, runs, "r2", test="paper", resamples=50)
    print(summary)
    assert p_values(record)["ifpe-spe"] < 0.05
