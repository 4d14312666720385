import math
import shlex

import numpy as np
import pytest

from afpe_monai import InputError, load_bundle
from afpe_monai.cli import main
from afpe_monai.data.scan_types import VOLUME
from afpe_monai.experiments.plan import plan
from afpe_monai.experiments.proposal import Measurements, Proposal, propose_geometry
from afpe_monai.files import read_json
from afpe_monai.networks import backbone as hub
from tests.backbones import save_backbone
from tests.data.readers.builders import movie, write_nifti, write_video
from tests.runs import train
from tests.workflow import test_own_data
from tests.workflow.test_channels import write_pairs


@pytest.fixture(autouse=True)
def without_transformers(monkeypatch):
    monkeypatch.setattr(hub, "can_load_backbones", lambda: False)


@pytest.fixture
def with_default_backbone(monkeypatch, tmp_path):
    save_backbone(tmp_path / "facebook/dinov2-small", patch_size=14)
    monkeypatch.setattr(hub, "can_load_backbones", lambda: True)
    monkeypatch.chdir(tmp_path)  # where a folder of that name stands in for the hub


def write_manifest(folder, write):
    rows = [f"{write(folder, row).name},{'ab'[row % 2]}" for row in range(20)]
    (folder / "list.csv").write_text("\n".join(["image,label", *rows]))
    return str(folder / "list.csv")


def volumes(folder, spacing):
    values = np.random.default_rng(0).integers(0, 200, (28, 28, 7), dtype=np.uint8)
    return write_manifest(
        folder, lambda folder, row: write_nifti(folder / f"{row}.nii", values, spacing(row))
    )


def test_equal_fields_of_view_get_cubic_patches_and_one_correlation_length(tmp_path):
    reasons = plan("organ3d_afpe", tmp_path / "plan.json", manifest=volumes(tmp_path, lambda _: (1, 1, 2)))
    overlay = read_json(tmp_path / "plan.json")
    assert (overlay["coordinates"], overlay["patch_size"]) == ("normalized", [4, 4, 2])
    assert overlay["scales"] == pytest.approx(
        0.5 * np.array([28, 28, 14]) / (28 * 28 * 14) ** (1 / 3), abs=0.005
    )
    assert "same field of view" in reasons


def test_mixed_fields_of_view_get_millimetres_and_the_overlay_trains(tmp_path):
    manifest = volumes(tmp_path, lambda row: (1, 1, 2 if row < 5 else 4))
    main(["plan", "organ3d_afpe", "--manifest", manifest, "--output", str(tmp_path / "plan.json")])
    trained = train("organ3d_afpe", tmp_path / "run", tmp_path / "plan.json", manifest=manifest, epochs=1)
    network = load_bundle(trained.root)
    assert network.positions.physical
    assert network.patch_size == [4, 4, 1]
    assert network.positions.encoding.scales.tolist() == pytest.approx([1 / (2 * 28)] * 3, rel=0.01)
    assert read_json(tmp_path / "plan.json")["scales"] == f"{28 / math.pi:.3g} mm"
    plan(str(trained.root), tmp_path / "again.json", manifest=manifest, image_size=28)
    assert read_json(tmp_path / "again.json") == read_json(tmp_path / "plan.json") | {"image_size": 28}


@pytest.mark.slow
def test_a_manifest_alone_gives_a_command_that_trains_two_series(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_pairs(tmp_path)
    main(["plan", "--manifest", "list.csv", "--epochs", "1"])
    *reasons, command = capsys.readouterr().out.splitlines()
    overlay = read_json(tmp_path / "plan.json")
    assert (overlay["series"], overlay["coordinates"]) == (["ct", "mr"], "physical")
    assert (overlay["image_size"], overlay["patch_size"]) == ([16, 12, 6], [4, 4, 1])
    for name in ("bundle", "image_size", "patch_size", "coordinates", "scales", "batch_size", "epochs"):
        assert any(line.startswith(f"{name} ") for line in reasons)
    main([*shlex.split(command)[1:], "--resamples", "20"])
    assert read_json(tmp_path / "runs/plan/configs/inference.json")["intensity"] == ["hu", "percentile"]
    assert len(load_bundle("runs/plan").series.weight) == 2


def test_large_scans_lose_their_fine_axes_and_keep_their_thick_slices():
    measured = Measurements(np.array([[512, 512, 32]]), np.array([[0.5, 0.5, 5]]), True, 1, 0)
    propose_geometry(proposal := Proposal({}), measured, VOLUME)
    assert proposal.settings["image_size"] == [64, 64, 32]  # 2¹⁷ voxels of 4 × 4 × 5 mm
    assert proposal.settings["patch_size"] == [8, 8, 6]  # 32 mm; at 28 mm there would be 600 patches


@pytest.mark.parametrize(("kind", "bundle"), [("radiograph", "chestx_afpe"), ("video", "echonet_afpe")])
def test_the_scans_choose_the_bundle_and_few_of_them_a_small_network(kind, bundle, tmp_path):
    manifest = test_own_data.write_manifest(tmp_path, kind)
    assert f"bundle {bundle}:" in plan(None, tmp_path / "plan.json", manifest=manifest)
    trained = train(bundle, tmp_path / "run", tmp_path / "plan.json", manifest=manifest, epochs=1)
    assert (read_json(tmp_path / "plan.json")["network_def#num_layers"], trained.weights.is_file()) == (
        3,
        True,
    )


def test_the_printed_command_names_the_data(tmp_path):
    (folder := tmp_path / "my $scans").mkdir()
    manifest = volumes(folder, lambda _: (1, 1, 2))
    *_, command = plan("organ3d_afpe", folder / "plan.json", manifest=manifest).splitlines()
    *_, overlay, option, value, _, _ = shlex.split(command)
    assert (overlay, option, value) == (str(folder / "plan.json"), "--manifest", manifest)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"spacng": 1}, "Did you mean 'spacing'"),
        ({"encoding": "spe"}, "Leave it out"),
        ({"finetune_from": "run"}, "Fine-tune without one"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        plan("echonet_afpe", tmp_path / "plan.json", manifest="list.csv", **setting)


def test_a_video_keeps_the_bundles_scale_in_time(tmp_path):
    manifest = write_manifest(
        tmp_path, lambda folder, row: write_video(folder / f"{row}.avi", movie(4, 16, 16))
    )
    plan("echonet_afpe", tmp_path / "plan.json", manifest=manifest)
    overlay = read_json(tmp_path / "plan.json")
    assert (overlay["patch_size"], overlay["scales"]) == ([2, 4, 4], [0.785, 0.5, 0.5])


def test_a_plan_needs_data_and_patches(tmp_path):
    with pytest.raises(InputError, match="Name the data"):
        plan("organ3d_afpe", tmp_path / "plan.json")
    with pytest.raises(InputError, match="no patch size"):
        plan("feret_mlp", tmp_path / "plan.json", dataset_dir=str(tmp_path))


@pytest.mark.usefixtures("with_default_backbone")
@pytest.mark.parametrize(
    ("kind", "bundle", "size"),
    [
        ("volume", "organ3d_afpe", [84, 84, 10]),
        ("radiograph", "chestx_afpe", [84, 84]),
        ("video", "echonet_afpe", [84, 84]),
    ],
)
def test_few_cases_get_the_pretrained_overlay(kind, bundle, size, tmp_path):
    manifest = test_own_data.write_manifest(tmp_path, kind)
    assert "that of pretrained.json on facebook/dinov2-small" in plan(
        None, tmp_path / "plan.json", manifest=manifest
    )
    assert read_json(tmp_path / "plan.json")["image_size"] == size
    trained = train(bundle, tmp_path / "run", tmp_path / "plan.json", stock=True, manifest=manifest, epochs=1)
    assert load_bundle(trained.root).backbone.frozen


@pytest.mark.usefixtures("with_default_backbone")
def test_the_backbone_can_be_set_or_refused(tmp_path):
    manifest = volumes(tmp_path, lambda _: (1, 1, 2))
    main(
        ["plan", "--manifest", manifest, "--output", "tuned.json", "--train_blocks", "1", "--batch_size", "2"]
    )
    assert read_json(tmp_path / "tuned.json")["train_blocks"] == 1
    main(["plan", "--manifest", manifest, "--backbone", "None"])
    assert "backbone" not in read_json(tmp_path / "plan.json")


def test_without_transformers_the_plan_says_how_to_get_it(tmp_path):
    manifest = volumes(tmp_path, lambda _: (1, 1, 2))
    assert 'pip install ".[pretrained]"' in plan(None, tmp_path / "plan.json", manifest=manifest)
    with pytest.raises(InputError, match="needs transformers"):
        plan(None, tmp_path / "asked.json", manifest=manifest, train_blocks=1)
