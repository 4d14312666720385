"""The formats that release 0.2.0 added keep opening."""

import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from monai.bundle import run

from afpe_monai.errors import InputError
from afpe_monai.files import read_json
from afpe_monai.tables import read_table
from afpe_monai.workflow import Bundle
from tests.runs import evaluate, train
from tests.zoo.commands import run as command
from tests.zoo.commands import snapshot


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored/0.2.0", tmp_path / "stored"))


def assert_same_table(now, then):
    stored = read_table(Path(then))
    for new, old in zip(read_table(Path(now)).rows, stored.rows, strict=True):
        for column in stored.columns:
            if new[column] != old[column]:
                assert float(new[column]) == pytest.approx(float(old[column]), rel=1e-3, abs=1e-4), column


def predict(name, *arguments):
    command("get", f"packed/{name}_v0.2.0.zip", "zoo")
    command("predict", f"zoo/{name}", *arguments, "--output", "now.csv")
    assert_same_table("now.csv", f"{name}.csv")


def test_an_ensemble_predicts_as_it_did():
    predict("ensemble", "scans/0.nii.gz")


def test_a_bundle_with_a_backbone_predicts_as_it_did_and_replaces_its_embeddings():
    then = dict(np.load("embeddings.npz"))
    predict("backbone", "scans/0.nii.gz", "--embeddings", "embeddings.npz")
    np.testing.assert_allclose(np.load("embeddings.npz")["features"], then["features"], atol=1e-4)


def test_a_segmentation_predicts_as_it_did():
    predict("segmentation", "volume.nii.gz", "--segmentations", "now")
    now, then = (nibabel.load(f"{folder}/volume.nii.gz").get_fdata() for folder in ("now", "labels"))
    assert (now == then).mean() > 0.99


def test_a_segmentation_brings_its_network_to_fine_tuning():
    command("get", "packed/segmentation_v0.2.0.zip", "zoo")
    settings = {"finetune_from": "zoo/segmentation", "learning_rate": 1e-9, "epochs": 1, "stock": True}
    tuned = train("segment_afpe", Path("tuned"), **settings)
    ours, theirs = (torch.load(each.weights) for each in (tuned, Bundle(Path("zoo/segmentation"))))
    torch.testing.assert_close(ours["down.1.0.weight"], theirs["down.1.0.weight"])


def test_a_run_scores_as_it_did_and_resumes_on_its_own_data_alone():
    trained = Bundle(Path("run"))
    assert evaluate(trained, Path("now")).keys() >= read_json(Path("results/metrics.json")).keys()
    assert_same_table("now/predictions.csv", "results/predictions.csv")

    resume = {"config_file": "run/configs/train.json", "output_dir": "run", "resume": True}
    run("training", epochs=2, **resume)
    assert [row["epoch"] for row in trained.history()] == [1, 2]
    shutil.copy("scans/0.nii.gz", "scans/2.nii.gz")
    with pytest.raises(InputError, match="the data has changed"):
        run("training", epochs=3, **resume)


def test_a_cross_validation_goes_on_without_training_again():
    folds = snapshot(Path("crossval/folds"))
    shutil.copy("crossval/predictions.csv", "then.csv")
    command("crossval", "run", "--folds", 2, "--resamples", 20, "--output", "crossval")
    assert snapshot(Path("crossval/folds")) == folds
    assert_same_table("crossval/predictions.csv", "then.csv")
    assert Bundle(Path("crossval/ensemble")).weights.is_file()
