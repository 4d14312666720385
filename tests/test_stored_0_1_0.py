"""What release 0.1.0 stored keeps opening."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from monai.bundle import run

from afpe_monai import Predictor
from afpe_monai.analysis.predictions import read_predictions
from afpe_monai.bundle.provenance import count_learned
from afpe_monai.cli import main
from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.sources.splits import apply_split
from afpe_monai.files import read_json
from afpe_monai.tasks import Regression
from afpe_monai.workflow import Bundle
from tests.runs import BUNDLES, configs, evaluate

INPUTS = {
    "organ3d_afpe": "volume.nii.gz",
    "feret_mlp": "mask.nii.gz",
    "chestx_afpe": "image.png",
    "echonet_afpe": "video.avi",
}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored/0.1.0", tmp_path / "stored"))
    return Path.cwd()


@pytest.mark.parametrize("name", BUNDLES)
def test_a_packed_bundle_predicts_as_it_did(stored, name):
    main(["get", str(next(stored.glob(f"packed/{name}_v*.zip"))), "zoo"])
    main(["predict", f"zoo/{name}", INPUTS[name], "--output", "now.csv"])
    now, then = (read_predictions(stored / file) for file in ("now.csv", f"{name}.csv"))
    assert (now.task, now.ids) == (then.task, then.ids)
    np.testing.assert_allclose(now.predicted, then.predicted, rtol=1e-4, atol=1e-5)


def test_a_run_scores_as_it_did_and_resumes(stored):
    trained = Bundle(stored / "run")
    then, now = read_json(stored / "results" / "metrics.json"), evaluate(trained, stored / "now")
    assert now.keys() >= then.keys()
    assert now["metrics"]["auroc"]["value"] == pytest.approx(then["metrics"]["auroc"]["value"], abs=0.01)

    (first,) = trained.history()
    run("training", config_file=str(trained.config("train")), output_dir="run", resume=True, epochs=2)
    assert [row["epoch"] for row in trained.history()] == [1, 2]
    assert trained.history()[0] == first


# What the stored run was begun with, beside the bundle's own train.json.
TYPED = {
    "phantoms": 88,
    "image_size": 8,
    "batch_size": 16,
    "train_tokens": 16,
    "val_interval": 1,
    "device": "cpu",
    **{
        f"network_def#{name}": size
        for name, size in {"hidden_size": 12, "mlp_dim": 12, "dim_head": 8}.items()
    },
    "network_def#num_layers": 1,
    "network_def#num_heads": 2,
}


def test_repeating_a_runs_command_with_todays_bundle_resumes_it(stored):
    run(
        "training",
        config_file=configs("organ3d_afpe", "train"),
        output_dir="run",
        resume=True,
        epochs=2,
        **TYPED,
    )
    assert [row["epoch"] for row in Bundle(stored / "run").history()] == [1, 2]


def test_a_stored_bundle_takes_a_stated_intensity(stored):
    volume = [Case(np.linspace(20, 80, 8**3).reshape(8, 8, 8), id="ct")]
    image = Predictor("run", intensity="hu").prepare(volume[0])["image"] * 64 + 127.5
    assert [image.min().item(), image.max().item()] == [round((hu + 160) / 400 * 255) for hu in (20, 80)]


def test_a_runs_lists_of_cases_still_apply(stored):
    trained = Bundle(stored / "lists")
    cases = [Case(Path(f"{row}.png"), id=f"{row}.png", patient=f"P{row // 2}") for row in range(6)]
    dealt = apply_split(Cohort("list", Regression(()), {"test": cases}), trained.split_file)
    assert [len(cases) for cases in dealt.splits.values()] == [2, 2, 2]
    assert [count_learned(trained, cases) for cases in dealt.splits.values()] == [2, 0, 0]


def test_predictions_compare_as_they_did(stored):
    main(["compare", "first.csv", "second.csv", "--resamples", "20", "--output", "now"])
    then, now = (read_json(stored / folder / "comparison.json") for folder in (".", "now"))
    assert now.keys() >= then.keys()
    assert now["pairs"][0]["difference"] == pytest.approx(then["pairs"][0]["difference"])


def test_a_study_goes_on(stored):
    then = read_json(stored / "study" / "study.json")["runs"]
    main(["study", "run", "--output", "study", "--encodings", "afpe", "--seeds", "0,1", "--resamples", "20"])
    now = read_json(stored / "study" / "study.json")["runs"]
    assert len(now) == 2
    assert now.items() > then.items()


def test_a_search_goes_on(stored):
    then = read_json(stored / "search" / "search.json")["trials"]
    main(["tune", "run", "--output", "search", "--trials", "2"])
    now = read_json(stored / "search" / "search.json")["trials"]
    assert (len(now), now[:1]) == (2, then)
