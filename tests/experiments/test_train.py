"""From labelled cases to a model in one call: `fit`, and `train` and `crossval` without a bundle."""

import logging
import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from afpe_monai import Case, InputError, Predictor, Scan, fit
from afpe_monai.data.readers import guards
from afpe_monai.experiments.recipe import Recipe
from afpe_monai.files import read_json
from afpe_monai.networks import backbone as hub
from afpe_monai.tables import write_table
from afpe_monai.workflow import Bundle
from tests.data.readers.builders import write_nifti
from tests.runs import SMALL_VIT, flags
from tests.zoo.commands import refusal, run, snapshot

SPACING, COUNT = (2, 2, 5), 24
SMALL = {**SMALL_VIT, "epochs": 1, "device": "cpu"}


@pytest.fixture(scope="module", autouse=True)
def without_transformers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hub, "can_load_backbones", lambda: False)
        yield


def ct(index):
    """Air, and in it a block that is 300 HU denser in each odd case. The last case has metal."""
    voxels = np.full((12, 12, 4), -1000, np.int16)
    voxels[2:10, 2:10] = np.random.default_rng(index).normal(300 * (index % 2), 20, (8, 8, 4))
    voxels[4:6, 4:6] += 1000 * (index == COUNT - 1)
    return voxels


def scans(spacing=SPACING):
    return [Scan.from_array(ct(index), spacing=spacing) for index in range(COUNT)]


def cases(target, spacing=SPACING):
    return [Case(scan, target(index), f"P{index}") for index, scan in enumerate(scans(spacing))]


def class_of(index):
    return ("dark", "light")[index % 2]


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    rows = [
        (write_nifti(folder / f"{n}.nii", ct(n), SPACING).name, f"P{n}", class_of(n)) for n in range(COUNT)
    ]
    write_table(folder / "list.csv", ("image", "patient_id", "label"), rows)
    return folder / "list.csv"


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A classifier of arrays, and all that was written while it trained."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("empty"))
        patch.setenv("AFPE_MONAI_CACHE", str(folder / "cache"))
        return fit(cases(class_of), **SMALL | {"epochs": 12}), snapshot(folder)


def test_fit_learns_classes_from_arrays_and_writes_nothing(fitted):
    predictor, written = fitted
    result = predictor.predict([Scan.from_array(ct(index), spacing=SPACING) for index in range(100, 110)])
    assert list(result.task.outputs) == ["dark", "light"]
    assert roc_auc_score([0, 1] * 5, result.predicted[:, 1]) == 1
    assert not written


def test_a_saved_model_is_a_whole_bundle_that_predicts_the_same(fitted, manifest, tmp_path):
    predictor = fitted[0]
    predictor.save(tmp_path / "run")
    before, after = (each.predict(scans()) for each in (predictor, Predictor(tmp_path / "run")))
    np.testing.assert_allclose(after.predicted, before.predicted, atol=1e-6)
    assert after.unfamiliar == before.unfamiliar
    run("evaluate", tmp_path / "run", "--manifest", manifest, "--output", tmp_path / "out", "--resamples", 20)
    scored = pd.read_csv(tmp_path / "out/predictions.csv", index_col="id")["pred_light"]
    files = [f"{index}.nii" for index in range(COUNT)]
    np.testing.assert_allclose(
        scored[files], predictor.predict(manifest.parent / n for n in files).predicted[:, 1], atol=1e-5
    )
    run("pack", tmp_path / "run", "--output", tmp_path / "dist")
    with pytest.raises(InputError, match="not an empty folder"):
        predictor.save(tmp_path / "run")


def test_an_array_has_the_usual_checks_and_is_not_taken_for_medmnist(fitted):
    greys = np.random.default_rng(0).integers(0, 256, (28, 28, 28), np.uint8)
    result = fitted[0].predict([Scan.from_array(greys, spacing=SPACING), scans()[0]])
    assert np.isnan(result.predicted).any(axis=1).tolist() == [True, False]
    assert "Hounsfield" in result.notes[0] or "HU" in result.notes[0]
    blank = Case(Scan.from_array(np.zeros_like(ct(0)), spacing=SPACING), "dark", "Q")
    with pytest.raises(InputError, match="is blank"):
        fit([*cases(class_of), blank], "organ3d_afpe", **SMALL)


def test_fit_learns_numbers_with_a_named_bundle_into_a_folder(tmp_path):
    wide = cases(lambda index: 1000.0 + index, spacing=(40, 40, 5))  # than any organ of the shipped model
    predictor = fit(wide, "organ3d_afpe", output_dir=tmp_path, image_size=8, **SMALL)
    assert (Bundle(tmp_path).task.kind, len(Bundle(tmp_path).history())) == ("regression", 1)
    assert predictor.predict(wide[:3]).predicted == pytest.approx(1012, abs=30)


def test_a_plan_measures_arrays_by_their_spacing():
    [plan] = Recipe.find(None, [], {}, cases(class_of, spacing=(40, 40, 30))).overlays
    extent = np.array([480, 480, 120])
    assert plan["scales"] == pytest.approx(0.5 * extent / extent.prod() ** (1 / 3), abs=0.005)


def test_fit_learns_label_maps_and_returns_them_on_the_scans_grid(tmp_path):
    predictor = fit(cases(lambda index: (ct(index) > -500) * np.uint8(3))[:8], epochs=1, device="cpu")
    scan = Scan.from_array(ct(0)[:11], spacing=SPACING)
    result = predictor.predict([scan])
    [labels] = result.label_maps
    assert labels.shape == (11, 12, 4)
    assert set(np.unique(labels)) <= {0, 3}
    assert result.predicted[0, 0] == pytest.approx((labels == 3).sum() * np.prod(SPACING) / 1000)
    predictor.save(tmp_path)
    np.testing.assert_array_equal(Predictor(tmp_path).predict([scan]).label_maps[0], labels)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"temperature": 5}, "temperature has no effect"),
        ({"resamples": 20}, "resamples has no effect"),
        ({"phantoms": 20}, "phantoms has no effect"),
        ({"encoding": "spe"}, "name a bundle"),
        ({"overlays": ["paper"]}, "An overlay is for one bundle"),
    ],
    ids=str,
)
def test_typed_settings_keep_their_checks(settings, message):
    with pytest.raises(InputError, match=message):
        fit(cases(class_of), **settings)


def test_planning_swallows_no_warning_that_is_given_only_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(guards, "_given", set())
    image = nibabel.Nifti1Image(ct(0), np.eye(4))
    image.header["pixdim"][1:4] = SPACING
    image.to_filename(tmp_path / "scan.nii")
    Recipe.find(
        None,
        [],
        {},
        [Case(shutil.copy(tmp_path / "scan.nii", tmp_path / f"{n}.nii"), class_of(n)) for n in range(12)],
    )
    assert caplog.text.count("its sform has steps of 1") == 1


def command(name, manifest, output, *more):
    return [name, "--manifest", manifest, "--output", output, "--resamples", 20, *flags(SMALL), *more]


@pytest.fixture(scope="module")
def trained(manifest):
    run(*command("train", manifest, manifest.parent / "run"))
    return manifest.parent / "run"


def test_train_scores_the_test_split_of_the_model_that_fit_gives(trained, manifest):
    split, scored = (pd.read_csv(trained / name) for name in ("split.csv", "evaluation/predictions.csv"))
    assert sorted(scored["id"]) == sorted(split["id"][split["split"] == "test"])
    assert (trained / "evaluation/report.html").is_file()
    result = fit(manifest, **SMALL).predict(manifest.parent / name for name in scored["id"])
    np.testing.assert_allclose(result.predicted[:, 1], scored["pred_light"], atol=1e-5)


def test_train_resumes_its_plan_and_says_each_thing_once(trained, manifest, tmp_path, caplog):
    again = command("train", manifest, shutil.copytree(trained, tmp_path / "run"))
    assert "already holds a run" in refusal(*again)
    assert "learning_rate was" in refusal(*again, "--resume", "True", "--learning_rate", 0.1)
    caplog.clear()
    with caplog.at_level(logging.INFO):
        run(*again, "--resume", "True", "--epochs", 2)
    assert [row["epoch"] for row in Bundle(tmp_path / "run").history()] == [1, 2]
    assert "Resuming after epoch 1" in caplog.text
    lines = [line for message in caplog.messages for line in message.splitlines() if line]
    assert len(set(lines)) == len(lines)
    assert str(tmp_path / "run/evaluation") in lines[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--subgroups", "site"], "site"),
        (["--resamples", 1], "resamples"),
        (["--output_dir", "x"], "output_dir"),
    ],
)
def test_train_finds_faults_before_it_trains(manifest, tmp_path, options, message):
    assert message in refusal(*command("train", manifest, tmp_path / "run", *options))
    assert not (tmp_path / "run").exists()


def test_crossval_plans_too_and_its_folds_share_one_window(manifest, tmp_path):
    rows = [(manifest.parent / f"{n}.nii", f"P{n}", class_of(n), n // 16) for n in range(8, COUNT)]
    write_table(tmp_path / "list.csv", ("image", "patient_id", "label", "fold"), rows)
    arguments = command("crossval", tmp_path / "list.csv", tmp_path / "cv")
    run(*arguments)
    bundles = [tmp_path / "cv" / name for name in ("folds/0/bundle", "folds/1/bundle", "ensemble")]
    [window] = {tuple(read_json(each / "configs/inference.json")["window"]) for each in bundles}
    assert window[1] > 1200  # The metal is in one fold, so the other's training cases end below 400 HU.

    before = snapshot(tmp_path / "cv/folds/0"), (tmp_path / "cv/predictions.csv").read_bytes()
    shutil.rmtree(tmp_path / "cv/folds/1")
    run(*arguments)
    assert (snapshot(tmp_path / "cv/folds/0"), (tmp_path / "cv/predictions.csv").read_bytes()) == before
    assert "epochs was 1, and is now 2" in refusal(*arguments, "--epochs", 2)
