"""`crossval`, its ensemble, and `study --folds`."""

import shutil

import numpy as np
import pytest
import torch
from scipy import special
from sklearn.metrics import roc_auc_score

from afpe_monai import InputError, load_bundle
from afpe_monai.analysis.predictions import read_predictions
from afpe_monai.files import read_json
from afpe_monai.tables import read_table, write_table
from afpe_monai.workflow import Bundle
from afpe_monai.workflow.predictor import Predictor
from tests.backbones import save_backbone
from tests.data.readers.builders import write_nifti
from tests.experiments.killing import kill_midway, stalling_overlay
from tests.runs import evaluate, flags, tiny, train
from tests.zoo.commands import refusal, run


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """Eighteen patients with two scans each. The last three are the test split."""
    folder, rows = tmp_path_factory.mktemp("scans"), []
    for index in range(36):
        patient, random = index // 2, np.random.default_rng(index)
        write_nifti(
            folder / f"{index}.nii", random.normal(40 * (patient % 2), 90, (8, 8, 6)).astype(np.int16)
        )
        split = "test" if patient >= 15 else "train"
        rows.append(
            (f"{index}.nii", patient, ["dark", "bright"][patient % 2], "ABC"[patient // 2 % 3], split)
        )
    write_table(folder / "list.csv", ("image", "patient_id", "label", "site", "split"), rows)
    return folder / "list.csv"


def arguments(manifest, output, *more, stock=False):
    settings = tiny(
        "organ3d_afpe", stock, manifest=manifest, targets="label", intensity="hu", average_epochs=0
    )
    options = ["--folds", 3, "--resamples", 20, "--output", output]
    return ["crossval", "organ3d_afpe", *options, *flags(settings), *more]


@pytest.fixture(scope="module")
def done(manifest):
    run(*arguments(manifest, manifest.parent / "cv", "--subgroups", "site", "--jobs", 2))
    return manifest.parent / "cv"


def members(folder):
    return [Bundle(fold / "bundle") for fold in sorted((folder / "folds").iterdir())]


def probabilities(bundle, *scans, **settings):
    predictor = Predictor(bundle, **settings)
    return predictor.predict(predictor.find_cases(scans)).predicted


def test_each_case_is_predicted_once_by_a_model_that_never_saw_its_patient(done):
    rows = read_table(done / "predictions.csv").rows
    assert sorted(row["id"] for row in rows) == sorted(f"{index}.nii" for index in range(30))
    for row in rows:
        seen = read_table(members(done)[int(row["fold"])].split_file).rows
        assert {each["split"] for each in seen if each["group"] == row["group"]} == {"test"}
        assert not {each["group"] for each in seen} & {"15", "16", "17"}
    assert [row["id"] for row in read_table(done / "test_predictions.csv").rows] == [
        f"{n}.nii" for n in range(30, 36)
    ]


def test_the_scores_are_pooled_by_fold_and_by_subgroup(done):
    record, pooled = read_json(done / "metrics.json"), read_predictions(done / "predictions.csv")
    assert record["metrics"]["auroc"]["value"] == pytest.approx(roc_auc_score(pooled.true, pooled.predicted))
    own = np.array(pooled.facts["fold"]) == "1"
    expected = roc_auc_score(pooled.true[own], pooled.predicted[own])
    assert record["folds"]["1"]["auroc"]["value"] == pytest.approx(expected)
    assert {name: row["cases"] for name, row in record["subgroups"].items()} == {
        "site: A": 12,
        "site: B": 10,
        "site: C": 8,
    }
    assert record["calibration"].keys() == {"before", "after"}


def test_the_methods_say_what_the_folds_did(done):
    methods = read_json(done / "metrics.json")["methods"]
    splits = [row["split"] for member in members(done) for row in read_table(member.split_file).rows]
    assert "3-fold cross-validation" in methods
    assert "stratified by label" in methods
    assert "split by patient (the column patient_id)" in methods
    assert f"{splits.count('val') / 60:.0%} were set aside" in methods


def test_the_ensemble_averages_its_calibrated_members_and_says_how_they_differ(done, manifest, tmp_path):
    scan = manifest.parent / "33.nii"
    each = np.concatenate([probabilities(member.root, scan) for member in members(done)])
    run("predict", done / "ensemble", scan, "--output", tmp_path / "out.csv")
    [row], scored = read_table(tmp_path / "out.csv").rows, read_table(done / "test_predictions.csv").rows[3]
    for own in (row, scored):
        assert float(own["pred_bright"]) == pytest.approx(
            special.softmax(np.log(each).mean(axis=0))[0], abs=1e-5
        )
        assert float(own["disagreement_bright"]) == pytest.approx(each[:, 0].std(ddof=1), abs=1e-5)
        assert {own["positive_bright"], own["unfamiliar"]} <= {"0", "1"}


@pytest.mark.slow
def test_the_ensemble_packs_and_exports_but_does_not_train(done, manifest, tmp_path):
    run("pack", done / "ensemble", "--output", tmp_path)
    run("get", next(tmp_path.glob("*.zip")), tmp_path / "zoo")
    scan = manifest.parent / "0.nii"
    np.testing.assert_array_equal(
        probabilities(tmp_path / "zoo/ensemble", scan), probabilities(done / "ensemble", scan)
    )
    assert not list((tmp_path / "zoo").rglob("*.csv"))
    for suffix in (".ts", ".onnx"):
        run("export", done / "ensemble", "--output", tmp_path / f"model{suffix}")
    with pytest.raises(InputError, match="is an ensemble"):
        train("organ3d_afpe", tmp_path / "run", finetune_from=str(done / "ensemble"))


def test_scoring_the_ensemble_on_its_own_cases_is_a_leak(done, tmp_path):
    splits = [row for member in members(done) for row in read_table(member.split_file).rows]
    learned = {row["id"] for row in splits if row["split"] == "train"}
    assert evaluate(Bundle(done / "ensemble"), tmp_path, split="all")["seen_in_training"] == len(learned)


def test_other_settings_are_refused_and_lose_nothing(done, manifest):
    before = (done / "predictions.csv").read_bytes()
    assert "folds was 3, and is now 'site'" in refusal(*arguments(manifest, done, "--folds", "site"))
    assert (done / "predictions.csv").read_bytes() == before


@pytest.mark.slow
def test_a_killed_run_goes_on_to_the_same_predictions(done, manifest, tmp_path):
    command = arguments(manifest, tmp_path / "cv", "--overlay", stalling_overlay(tmp_path / "stall.json"))
    kill_midway(list(map(str, command)), Bundle(tmp_path / "cv/folds/1/bundle"), with_server=True)
    run(*command)
    ours, theirs = (read_predictions(each / "predictions.csv").predicted for each in (tmp_path / "cv", done))
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_the_manifests_folds_are_kept_and_a_frozen_backbone_is_stored_once(manifest, tmp_path):
    rows = [(manifest.parent / f"{n}.nii", "ab"[n % 2], "xy"[n // 2 % 2]) for n in range(24)]
    write_table(tmp_path / "list.csv", ("image", "label", "fold"), rows)
    save_backbone(tmp_path / "backbone")
    backbone = [
        "--overlay",
        "pretrained",
        "--backbone",
        tmp_path / "backbone",
        "--image_size",
        28,
    ]
    command = arguments(tmp_path / "list.csv", tmp_path / "cv", *backbone, stock=True)
    assert "--folds 3 has no effect" in refusal(*command)
    run(*command, "--folds", 2)
    folds = {row["id"]: row["fold"] for row in read_table(tmp_path / "cv/predictions.csv").rows}
    assert folds == {str(path): fold for path, _, fold in rows}
    shutil.rmtree(tmp_path / "backbone")
    weights = torch.load(tmp_path / "cv/ensemble/models/model.pt")
    name = next(key for key in weights if key.startswith("members.0.backbone"))
    assert weights[name].data_ptr() == weights[name.replace(".0.", ".1.", 1)].data_ptr()
    each = np.concatenate([probabilities(member.root, rows[0][0]) for member in members(tmp_path / "cv")])
    expected = special.softmax(np.log(each).mean(axis=0))
    np.testing.assert_allclose(probabilities(tmp_path / "cv/ensemble", rows[0][0])[0], expected, atol=1e-5)
    run("export", tmp_path / "cv/ensemble", "--output", tmp_path / "model.ts")


def test_a_rare_class_and_an_unused_setting_are_named_before_any_training(manifest, tmp_path):
    rows = [(manifest.parent / f"{n}.nii", "rare" if n < 2 else "ab"[n % 2]) for n in range(24)]
    write_table(tmp_path / "list.csv", ("image", "label"), rows)
    assert "rare: 2 patient(s)" in refusal(*arguments(tmp_path / "list.csv", tmp_path / "cv"))
    unused = arguments(manifest, tmp_path / "cv", "--temperature", 5)
    assert "temperature has no effect" in refusal(*unused)
    assert not (tmp_path / "cv").exists()


@pytest.mark.parametrize("name", ["feret_mlp", "segment_afpe", "chestx_afpe"])
@pytest.mark.slow
def test_the_other_tasks_and_a_stock_network(name, tmp_path):
    stock = name == "chestx_afpe"
    settings = flags(
        tiny(
            name,
            stock,
            epochs=1,
            **({"targets": "Mass,Nodule"} if stock else {"phantoms": 30} if name == "feret_mlp" else {}),
        )
    )
    run(
        "crossval",
        name,
        "--folds",
        2,
        "--resamples",
        20,
        "--output",
        tmp_path,
        *settings,
        *["--overlay", "baseline"] * stock,
    )
    assert "SYNTHETIC" in (tmp_path / "report.html").read_text()
    assert len(load_bundle(tmp_path / "ensemble").members) == 2
    run("export", tmp_path / "ensemble", "--output", tmp_path / "model.ts")
    if name == "segment_afpe":
        scan = write_nifti(tmp_path / "scan.nii", np.random.default_rng(0).normal(size=(40, 40, 4)))
        run("predict", tmp_path / "ensemble", scan, "--output", tmp_path / "out.csv")
    table = read_table(tmp_path / ("out.csv" if name == "segment_afpe" else "test_predictions.csv"))
    assert any(column.startswith("disagreement_") for column in table.columns)


@pytest.mark.slow
def test_a_study_compares_its_rows_on_the_same_folds_and_ends_in_a_verdict(done, manifest, tmp_path, capsys):
    # A study has no ensemble, so each of its folds would fit a window of its own.
    window = read_json(members(done)[0].config("inference"))["window"]
    _, *command = arguments(manifest, tmp_path / "study", "--encodings", "none,afpe", "--window", window)
    run("study", *command)
    record = read_json(tmp_path / "study/study.json")
    assert capsys.readouterr().out.strip().endswith(record["verdicts"][0]["sentence"])
    for fold in range(3):
        files = [
            tmp_path / f"study/runs/{row}_seed0_fold{fold}/test/predictions.csv" for row in ("none", "afpe")
        ]
        none, afpe, same = map(read_predictions, [*files, done / f"folds/{fold}/test/predictions.csv"])
        assert none.ids == afpe.ids == same.ids
        np.testing.assert_allclose(afpe.predicted, same.predicted, atol=1e-6)


def test_the_temperature_divides_the_logits_in_predictions_and_exports(done, manifest, tmp_path):
    member, scan = members(done)[0], manifest.parent / "33.nii"
    assert member.temperature != 1
    raw = probabilities(member.root, scan, calibration_temperature=1)
    calibrated = probabilities(member.root, scan)
    np.testing.assert_allclose(
        calibrated, special.softmax(np.log(raw) / member.temperature, axis=1), atol=1e-5
    )
    run("export", member.root, "--output", tmp_path / "model.ts")
    predictor = Predictor(member.root)
    image = predictor.prepare(predictor.find_cases([scan])[0])["image"]
    np.testing.assert_allclose(
        torch.jit.load(tmp_path / "model.ts")(image).softmax(1).detach(), calibrated, atol=1e-5
    )


def test_a_stated_sensitivity_is_reached_on_validation_without_training_again(done, tmp_path):
    points = evaluate(members(done)[0], tmp_path, split="val", sensitivity=1)["operating_points"]
    assert [row["sensitivity"]["value"] for row in points.values()] == [1, 1]
