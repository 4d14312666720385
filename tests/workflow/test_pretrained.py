"""The overlay pretrained.json, from training to an installed bundle."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from afpe_monai import InputError, Predictor, Trainer, load_bundle
from afpe_monai.analysis.predictions import read_predictions
from afpe_monai.bundle.config import resolve
from afpe_monai.data.batches import collate, geometry_of
from afpe_monai.data.features import CachedFeatures, with_cached_features
from afpe_monai.experiments.recipe import Checker, Recipe
from afpe_monai.experiments.study import list_variants
from afpe_monai.files import file_sha256, read_json
from afpe_monai.networks import backbone as hub
from afpe_monai.networks.backbone import Backbone
from afpe_monai.workflow import Bundle
from tests.backbones import save_backbone
from tests.data.readers.builders import write_nifti
from tests.runs import assert_same_weights, evaluate, infer, train
from tests.workflow.test_channels import write_pairs
from tests.workflow.test_own_data import write_manifest
from tests.zoo.commands import run, snapshot

KINDS = {"organ3d_afpe": "volume", "chestx_afpe": "radiograph", "echonet_afpe": "video"}


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    save_backbone(folder := tmp_path_factory.mktemp("private") / "tiny")
    return folder


@pytest.fixture(scope="module")
def manifests(tmp_path_factory):
    return {name: write_manifest(tmp_path_factory.mktemp(kind), kind) for name, kind in KINDS.items()}


@pytest.fixture(scope="module")
def fit(backbone, manifests):
    def fit(name, output, **settings):
        data = {"backbone": str(backbone), "manifest": manifests[name], "image_size": 16}
        return train(name, output, "pretrained", stock=True, **data | settings)

    return fit


@pytest.fixture(scope="module")
def bundles(fit, tmp_path_factory):
    return {name: fit(name, tmp_path_factory.mktemp("runs") / "mine") for name in KINDS}


@pytest.fixture
def pictures_seen(monkeypatch):
    """The input of each call of a backbone."""
    seen, forward = [], Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda self, x: seen.append(x) or forward(self, x))
    return seen


def assert_ways_agree(trained, folder, output):
    evaluate(trained, output / "scored")
    scored, predictor = read_predictions(output / "scored/predictions.csv"), Predictor(trained.root)
    assert np.ptp(scored.predicted, axis=0).min() > 1e-4
    for row, name in enumerate(scored.ids):
        predicted = predictor.predict(predictor.find_cases([folder / name])).predicted
        np.testing.assert_allclose(predicted[0], scored.predicted[row], rtol=1e-5)
    inferred = read_predictions(infer(trained, folder / name, output / "inferred"))
    np.testing.assert_allclose(inferred.predicted, predicted, rtol=1e-5)


@pytest.mark.parametrize("name", KINDS)
def test_cached_features_and_images_give_the_same_predictions(name, bundles, manifests, tmp_path):
    assert_ways_agree(bundles[name], Path(manifests[name]).parent, tmp_path)
    image = bundles[name].metadata["network_data_format"]["inputs"]["image"]
    assert image["num_channels"] == 1
    assert load_bundle(bundles[name].root).feature_mean.any()


@pytest.mark.parametrize("name", KINDS)
def test_heat_maps_and_torchscript_work(name, bundles, manifests, tmp_path):
    scan = next(Path(manifests[name]).parent.glob("3.*"))
    run("predict", bundles[name].root, scan, "--output", tmp_path / "p.csv", "--heatmaps", tmp_path)
    run("export", bundles[name].root, "--output", tmp_path / "model.ts")
    assert {path.suffix for path in tmp_path.iterdir()} == {".csv", ".png", ".ts"}


@pytest.mark.slow
def test_onnx_takes_any_number_of_slices(bundles, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    run("export", bundles["organ3d_afpe"].root, "--output", tmp_path / "model.onnx")
    inputs = {"image": torch.randn(1, 1, 9, 30, 11), "spacing": torch.tensor([[1.0, 2, 3]])}
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    (exported,) = session.run(None, {name: value.numpy() for name, value in inputs.items()})
    logits = load_bundle(bundles["organ3d_afpe"].root)(**inputs).detach()
    temperature = bundles["organ3d_afpe"].chosen["calibration_temperature"]
    np.testing.assert_allclose(exported, logits / temperature, atol=1e-4)


@pytest.mark.slow
def test_a_packed_bundle_predicts_elsewhere_without_hub_or_transformers(
    bundles, backbone, manifests, tmp_path
):
    trained, scan = bundles["organ3d_afpe"], Path(manifests["organ3d_afpe"]).with_name("3.nii.gz")
    run("pack", trained.root, "--output", tmp_path / "site", "--version", "1.0.0")
    run("get", tmp_path / "site/mine_v1.0.0.zip", tmp_path / "zoo")
    assert not any(str(backbone.parent).encode() in file for file in snapshot(tmp_path / "zoo").values())
    record = Bundle(tmp_path / "zoo/mine").metadata["afpe_monai"]["backbone"]
    assert record == {"name": "tiny", "revision": None, "sha256": file_sha256(backbone / "model.safetensors")}

    code = (
        "import sys; sys.modules['transformers'] = None; from afpe_monai.cli import main; main(sys.argv[1:])"
    )
    command = [
        sys.executable,
        "-c",
        code,
        "predict",
        tmp_path / "zoo/mine",
        scan,
        "--output",
        tmp_path / "p.csv",
    ]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    away = backbone.rename(backbone.with_name("away"))
    try:
        done = subprocess.run(command, env=offline, capture_output=True, text=True, check=False)
    finally:
        away.rename(backbone)
    assert done.returncode == 0, done.stderr
    predictor = Predictor(trained.root)
    expected = predictor.predict(predictor.find_cases([scan])).predicted
    np.testing.assert_allclose(read_predictions(tmp_path / "p.csv").predicted, expected, rtol=1e-5)


def test_features_are_kept_by_content_preprocessing_and_backbone(
    bundles, fit, manifests, pictures_seen, tmp_path
):
    copy = shutil.copytree(Path(manifests["chestx_afpe"]).parent, tmp_path / "copy") / "list.csv"
    fit("chestx_afpe", tmp_path / "again", manifest=str(copy), encoding="none", seed=1, split_seed=1)
    assert not pictures_seen
    fit("chestx_afpe", tmp_path / "shifted", **{"sampling#1#mean": 100})
    assert (distinct := len(pictures_seen)) > 0
    save_backbone(tmp_path / "other", seed=1)
    fit("chestx_afpe", tmp_path / "run", backbone=str(tmp_path / "other"), epochs=3)
    assert len(pictures_seen) == 2 * distinct


def test_features_beyond_the_memory_budget_come_from_disk(bundles):
    trained = bundles["organ3d_afpe"]
    held = with_cached_features(
        resolve(trained, stage="evaluation").build("validate#dataset"), load_bundle(trained.root)
    )
    steps, budget = (held.reading.transforms, held.transform.transforms), held[0][0]["image"].nbytes
    tight = CachedFeatures(held.cases, *steps, held.network, memory_budget=budget)
    for index in range(len(held)):
        assert torch.equal(tight[index][0]["image"], held[index][0]["image"])
    assert (sum(each.nbytes for each in tight._features.values()), tight._held) == (budget, {})
    images, features = (collate([get(0), get(1)]) for get in (tight.images, tight.__getitem__))
    torch.testing.assert_close(geometry_of(features), geometry_of(images))
    torch.testing.assert_close(features["source_spacing"], images["source_spacing"])
    assert tight.with_cases(held.cases[:1]).cached_image(0).dtype == torch.uint8


def test_only_the_last_blocks_learn(fit, backbone, manifests, tmp_path):
    trained = fit("organ3d_afpe", tmp_path / "run", train_blocks=1, backbone_learning_rate=0.01)
    start = resolve(trained).build("network_def").backbone
    hub.load_backbone(start, backbone)
    learned = load_bundle(trained.root).backbone.state_dict()
    changed = {key for key, value in start.state_dict().items() if not torch.equal(value, learned[key])}
    assert {key.split(".")[1] for key in changed} == {str(len(start.blocks) - 1)}
    assert_ways_agree(trained, Path(manifests["organ3d_afpe"]).parent, tmp_path)


def test_a_run_resumes_exactly_from_a_checkpoint_without_the_backbone(fit, monkeypatch, tmp_path):
    end_epoch = Trainer._end_epoch

    def save_and_stop(self):
        end_epoch(self)
        raise KeyboardInterrupt

    whole = fit("echonet_afpe", tmp_path / "whole", average_epochs=1)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_end_epoch", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            fit("echonet_afpe", tmp_path / "run", average_epochs=1)
    saved = torch.load(tmp_path / "run/checkpoint.pt")
    assert not [key for part in ("network", "average") for key in saved[part] if "backbone" in key]
    save_backbone(tmp_path / "other", seed=1)
    with pytest.raises(InputError, match="Cannot resume: backbone_config"):
        fit("echonet_afpe", tmp_path / "run", average_epochs=1, resume=True, backbone=str(tmp_path / "other"))
    assert_same_weights(whole, fit("echonet_afpe", tmp_path / "run", average_epochs=1, resume=True))


def test_a_new_revision_with_the_same_weights_resumes(fit, backbone, monkeypatch, tmp_path):
    def download(repository, name, revision):
        return shutil.copytree(backbone, tmp_path / (revision or newest), dirs_exist_ok=True) / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    for epochs, newest in enumerate(["first", "second"], 1):  # noqa: B007
        trained = fit("chestx_afpe", tmp_path / "run", backbone="lab/tiny", epochs=epochs, resume=True)
    assert (tmp_path / "second").is_dir()
    assert (len(trained.history()), trained.facts["backbone"]["revision"]) == (2, "first")


def test_the_backbone_gets_the_acquired_slices_of_a_sagittal_stack(fit, pictures_seen, tmp_path):
    for row in range(12):
        # Each acquired slice has one grey, so a reformat would be striped.
        greys = np.random.default_rng(row).permutation(255)[:5].astype(np.uint8)
        write_nifti(tmp_path / f"{row}.nii", np.tile(greys[:, None, None], (1, 32, 32)), (4, 0.6, 0.6))
    (tmp_path / "list.csv").write_text(
        "\n".join(["image,label", *(f"{i}.nii,{'ab'[i % 2]}" for i in range(12))])
    )
    trained = fit("organ3d_afpe", tmp_path / "run", manifest=str(tmp_path / "list.csv"), epochs=1)
    in_training = len(pictures_seen)
    Predictor(trained.root).predict(tmp_path / "0.nii")
    assert 1 < in_training < len(pictures_seen)
    for slices in pictures_seen[1:]:  # The first call checks the backbone's weights.
        assert slices.shape == (5, 1, 16, 16)
        assert np.ptp(slices.numpy(), axis=(2, 3)).max() < 0.01 < slices.std()


def test_a_trained_bundle_keeps_to_its_backbone(bundles, fit, tmp_path):
    parent, other = str(bundles["chestx_afpe"].root), tmp_path / "other"
    tuned = fit("chestx_afpe", tmp_path / "tuned", finetune_from=parent, split_seed=1)
    assert torch.equal(load_bundle(tuned.root).feature_mean, load_bundle(parent).feature_mean)
    save_backbone(other, seed=1)
    with pytest.raises(InputError, match="started from tiny"):
        fit("chestx_afpe", tmp_path / "run", finetune_from=parent, backbone=str(other))
    with pytest.raises(InputError, match="saved for the backbone tiny"):
        hub.load_backbone(load_bundle(parent).backbone, other)


def test_each_channel_goes_through_the_backbone(fit, tmp_path):
    trained = fit(
        "organ3d_afpe", tmp_path / "run", manifest=str(write_pairs(tmp_path)), channels=["ct", "mr"]
    )
    network = load_bundle(trained.root)
    assert network.feature_channels == 2 * network.backbone.out_channels
    assert evaluate(trained, tmp_path / "out")["cases"] > 0


def test_colours_of_equal_brightness_are_told_apart(fit, tmp_path):
    for row in range(20):
        Image.new("RGB", (16 + row, 16), [(200, 0, 0), (0, 102, 0)][row % 2]).save(tmp_path / f"{row}.png")
    rows = [f"{row}.png,{['red', 'green'][row % 2]}" for row in range(20)]
    (tmp_path / "list.csv").write_text("\n".join(["image,label", *rows]))
    trained = fit("chestx_afpe", tmp_path / "run", manifest=str(tmp_path / "list.csv"), epochs=6)
    predictor = Predictor(trained.root)
    cases = predictor.find_cases([tmp_path / "0.png", tmp_path / "1.png"])
    assert predictor.predict(cases).predicted.argmax(axis=1).tolist() == [1, 0]


@pytest.mark.parametrize("name", KINDS)
def test_a_study_takes_it_as_an_overlay_or_as_a_variant(name, backbone, manifests):
    settings, source = {"manifest": manifests[name]}, Bundle.find(name)
    recipe = Recipe.find(name, ["pretrained"], settings | {"backbone": str(backbone)})
    setups = [Checker(recipe).check(each) for each in list_variants(recipe, ["afpe", "none"]).values()]
    recipe = Recipe.find(name, [], settings)
    variant = list_variants(recipe, files=[source.config("pretrained"), source.config("baseline")])[
        "pretrained"
    ]
    assert not setups[0].trains_like(setups[1])
    assert Checker(recipe).check(variant | {"backbone": str(backbone)}).trains_like(setups[0])


def test_the_three_bundles_share_one_recipe():
    overlays = [read_json(Bundle.find(name).config("pretrained")) for name in KINDS]
    own = {"spatial_dims", "axes", "img_size", "scales", "colour"}
    shared = ("backbone", "train_blocks", "epochs", "batch_size", "learning_rate", "weight_decay")
    first, *others = (
        [*map(each.get, shared), {key: value for key, value in each["network_def"].items() if key not in own}]
        for each in overlays
    )
    assert others == [first, first]
