"""Experiments refuse data that has changed, and their reports carry its caveats but none of its names."""

import html
import re
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from afpe_monai import InputError
from afpe_monai.experiments.recipe import Recipe, portable, refuse_changes
from afpe_monai.experiments.runner import Runner
from afpe_monai.files import read_json
from afpe_monai.tables import write_table
from tests.data.readers.builders import write_nifti
from tests.runs import flags, tiny
from tests.zoo.commands import refusal, run, snapshot

OPTIONS = {
    "crossval": ["--resamples", 20],
    "study": ["--resamples", 20, "--encodings", "afpe", "--folds", "fold"],
    "tune": ["--trials", 1],
}


def command(name, folder):
    settings = tiny("organ3d_afpe", manifest=folder / "list.csv", targets="label", intensity="hu", epochs=1)
    return [name, "organ3d_afpe", "--output", folder / name, *OPTIONS[name], *flags(settings)]


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """Scans of unknown patients, one of which holds a NaN."""
    folder, rows = tmp_path_factory.mktemp("Hospital"), []
    for index in range(24):
        voxels = np.random.default_rng(index).normal(0, 90, (8, 8, 6)).astype(np.float32)
        voxels[0, 0, 0] = np.nan if index == 3 else 0
        write_nifti(folder / f"Jane Doe {index}.nii", voxels)
        rows.append((f"Jane Doe {index}.nii", "ab"[index % 2], "xy"[index // 12]))
    write_table(folder / "list.csv", ("image", "label", "fold"), rows)
    for name in OPTIONS:
        run(*command(name, folder))
    return folder


@pytest.fixture
def moved(done, tmp_path):
    return shutil.copytree(done, tmp_path / "moved")


def edit(folder, column, value, rows=0):
    table = pd.read_csv(folder / "list.csv")
    table.loc[rows, column] = value
    table.to_csv(folder / "list.csv", index=False)


CHANGES = {
    "scan": lambda folder: write_nifti(folder / "Jane Doe 0.nii", np.full((8, 8, 6), -50, np.int16)),
    "label": lambda folder: edit(folder, "label", "b"),
    "patient": lambda folder: edit(folder, "patient_id", [f"P{n}" for n in range(24)], slice(None)),
    "fold": lambda folder: edit(folder, "fold", "y"),
}


@pytest.mark.parametrize(
    ("name", "change"),
    [(name, change) for name in OPTIONS for change in CHANGES if (name, change) != ("tune", "fold")],
)
def test_changed_data_is_refused(name, change, moved):
    CHANGES[change](moved)
    assert "was begun with other" in refusal(*command(name, moved))


def test_a_case_without_a_number_is_left_out_of_the_pooled_scores(moved):
    table = pd.read_csv(file := moved / "crossval/folds/0/test/predictions.csv", dtype=str)
    table.loc[0, ["pred_a", "pred_b", "note"]] = None, None, "It is not in HU."
    table.to_csv(file, index=False)
    run(*command("crossval", moved))
    pooled = pd.read_csv(moved / "crossval/predictions.csv").dropna(subset="pred_a")
    assert len(pooled) == 23
    auroc = read_json(moved / "crossval/metrics.json")["metrics"]["auroc"]["value"]
    assert auroc == pytest.approx(roc_auc_score(pooled["true_a"], pooled["pred_a"]))


def test_an_unused_setting_is_refused_only_where_no_run_has_begun(done, tmp_path):
    with pytest.raises(InputError, match="temperature has no effect"):
        Runner("study", "runs", None, tmp_path).refuse_unused({"temperature": "it is SPE's"})
    Runner("study", "runs", None, done / "study").refuse_unused({"temperature": "it is SPE's"})


def test_a_new_row_of_a_study_needs_the_data_of_the_old_ones(moved):
    CHANGES["scan"](moved)
    assert "other data" in refusal(*command("study", moved), "--encodings", "none")


@pytest.mark.parametrize("name", ["crossval", "study", "tune"])
def test_a_stored_record_refuses_other_settings_and_stays_as_it_was(name, tmp_path, request, monkeypatch):
    release, output, *options = {
        "crossval": ["0.2.0", "crossval", "--folds", 2],
        "study": ["0.1.0", "study", "--encodings", "afpe", "--seeds", 1, "--resamples", 20],
        "tune": ["0.1.0", "search", "--trials", 2],
    }[name]
    monkeypatch.chdir(
        shutil.copytree(request.config.rootpath / "tests/stored" / release, tmp_path / "stored")
    )
    arguments, before = [name, "run", "--output", output, *options], snapshot(Path(output))
    assert "epochs was not set, and is now 3" in refusal(*arguments, "--epochs", 3)
    if name == "crossval":  # whose folds have kept their configs and fingerprints
        assert "warmup was" in refusal(*arguments, "--warmup", 0.5)
        scan = nibabel.load("scans/0.nii.gz")
        nibabel.Nifti1Image(np.roll(scan.dataobj, 1, axis=0), scan.affine).to_filename("scans/0.nii.gz")
        assert "other data" in refusal(*arguments)
    after = snapshot(Path(output))  # Optuna adds to its journal whenever that is opened.
    assert [file for file in before if not after[file].startswith(before[file])] == []


def test_a_stored_record_of_an_overlay_whose_keys_have_changed_goes_on():
    now = portable(Recipe.find("organ3d_afpe", ["paper"], {}).changes)
    before = {name: value for name, value in now.items() if name not in ("warmup", "decay")}
    before |= {"schedule#warmup_epochs": 0, "schedule#decay": 1.0}
    before["sampling#1"] = {"_target_": "afpe_monai.data.transforms.Standardized", "mean": 0, "std": 255}
    refuse_changes(before, now, "It", old_form=True)
    with pytest.raises(InputError, match="network_def#dim_head was 64"):
        refuse_changes(before, now | {"network_def#dim_head": 8}, "It", old_form=True)


def test_shifted_label_maps_with_the_same_voxel_counts_are_refused(tmp_path):
    labels = np.zeros((16, 16, 3), np.uint8)
    labels[4:8, 4:8] = 1
    for index in range(12):
        write_nifti(tmp_path / f"{index}.nii", np.random.default_rng(index).normal(labels))
        write_nifti(tmp_path / f"map{index}.nii", labels)
    rows = [(f"{index}.nii", f"map{index}.nii", index) for index in range(12)]
    write_table(tmp_path / "list.csv", ("image", "segmentation", "patient_id"), rows)
    settings = tiny("segment_afpe", manifest=tmp_path / "list.csv", epochs=1, image_size=16)
    options = ["--folds", 2, "--resamples", 20, "--output", tmp_path / "cv", *flags(settings)]
    run("crossval", "segment_afpe", *options)
    write_nifti(tmp_path / "map5.nii", np.roll(labels, 3, axis=0))
    assert "other data" in refusal("crossval", "segment_afpe", *options)


def test_reports_have_the_caveats_but_no_names_and_claim_no_patients(done):
    record = read_json(done / "crossval/metrics.json")
    assert "No patient was known" in record["methods"]
    assert "by patient" not in record["methods"]
    assert any(text.startswith("In fold") and "NaN in 1 of 384 voxels" in text for text in record["warnings"])
    flagged = pd.read_csv(done / "crossval/predictions.csv")["unfamiliar"].sum()
    for fold, name in enumerate("xy"):
        for own in read_json(done / f"crossval/folds/{fold}/test/metrics.json")["warnings"]:
            if "is not shown to beat" in own:  # The pooled scores settle that.
                continue
            text = re.sub(r"^\d+ (of the cases are unfamiliar)", rf"{flagged} \1", own)
            assert text in record["warnings"] or any(
                name in each.partition(":")[0] and each.endswith(text.removeprefix("In training: "))
                for each in record["warnings"]
            )
    [caveat] = read_json(done / "study/study.json")["caveats"]
    assert "patient" in caveat
    assert caveat in record["warnings"]
    for name in OPTIONS:
        page = html.unescape((done / name / "report.html").read_text())
        assert caveat in page
        assert "Doe" not in page
        assert "Hospital" not in page
    assert "Doe" not in (done / "study/study.json").read_text()
