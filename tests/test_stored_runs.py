"""Runs that release 0.2.0 left after their first of two epochs: one for each overlay of docs/extend.md.

runs.json has the command of each, what it predicted, and its losses when 0.2.0 itself resumed it.
"""

import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from monai.bundle import run

from afpe_monai import InputError, Predictor
from afpe_monai.files import read_json, write_json
from afpe_monai.workflow import Bundle
from tests.runs import configs, evaluate, infer

STORED = Path(__file__).parent / "stored"
ARCHIVE = STORED / "0.2.0/unfinished_runs.zip"
RUNS = read_json(zipfile.Path(ARCHIVE, "runs.json"))


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    for file in ("volume.nii.gz", "mask.nii.gz", "image.png", "video.avi"):
        shutil.copy(STORED / "0.1.0" / file, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for module in ("my_encoding", "my_task"):
        sys.modules.pop(module, None)


@pytest.mark.parametrize("name", RUNS)
def test_it_predicts_as_it_did_and_resumes_as_it_would_have(name):
    stored, trained = RUNS[name], Bundle(Path(name))
    predicted = Predictor(name).predict(stored["input"]).predicted[0]
    np.testing.assert_allclose(predicted, stored["predicted"], rtol=1e-4, atol=1e-5)
    run("training", config_file=str(trained.config("train")), output_dir=name, resume=True)
    assert [row["loss"] for row in trained.history()] == pytest.approx(stored["losses"], rel=0.01)
    assert "cohort" not in read_json(trained.config("train"))


@pytest.mark.parametrize("name", ["thin", "early_stop", "my_task", "video", "feret"])
def test_its_command_resumes_it_with_todays_bundle(name):
    stored = RUNS[name]
    settings = {key.replace("reading#3#", ""): value for key, value in stored["settings"].items()}
    files = configs(stored["bundle"], "train", *map(Path, stored["overlays"]))
    write_json(Path("typed.json"), settings)  # Some have no effect, which 0.2.0 let pass.
    run("training", config_file=[*files, "typed.json"], output_dir=name, resume=True)
    assert [row["loss"] for row in Bundle(Path(name)).history()] == pytest.approx(stored["losses"], rel=0.01)


@pytest.mark.parametrize("name", ["focal", "segment"])
def test_its_own_configs_evaluate_and_infer(name, tmp_path):
    trained = Bundle(Path(name))
    assert evaluate(trained, tmp_path / "scored")["cases"] > 0
    assert infer(trained, "volume.nii.gz", tmp_path / "inferred").is_file()


def test_edited_wiring_is_named_and_its_weights_can_be_fine_tuned():
    trained = Bundle(Path("focal"))
    config = read_json(trained.config("train"))
    config["train"]["dataloader"]["drop_last"] = True
    write_json(trained.config("train"), config)
    with pytest.raises(InputError, match=r"were edited.*\n  train#dataloader#drop_last$"):
        run("training", config_file=str(trained.config("train")), output_dir="focal", resume=True)
    settings = RUNS["focal"]["settings"] | {"epochs": 1, "finetune_from": "focal"}
    run("training", config_file=configs("organ3d_afpe", "train"), output_dir="tuned", **settings)
    assert Bundle(Path("tuned")).weights.is_file()
