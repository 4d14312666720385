"""segment_afpe, from users' files to label maps on their own grid."""

import json
import shutil

import nibabel
import numpy as np
import pytest
import torch
from monai.bundle import run as run_bundle
from PIL import Image
from scipy import ndimage
from scipy.spatial import distance

from afpe_monai import InputError
from afpe_monai.data import load_label_maps
from afpe_monai.errors import unwrapped
from afpe_monai.files import read_json
from afpe_monai.tables import read_table, write_table
from afpe_monai.workflow import Bundle, SegmentWindows, TaskLoss
from tests.data.readers.builders import write_nifti, write_series
from tests.runs import assert_same_weights, configs, evaluate, flags, infer, tiny, train
from tests.zoo.commands import refusal, run

SPACING = (1.0, 1.2, 6.0)
NAMES = {"shell": 3, "core": 20}
STOCK = {"spatial_dims": 3, "in_channels": "@num_channels", "out_channels": "@num_outputs"}
STOCK_NETWORKS = {
    "SegResNet": STOCK | {"blocks_down": [1, 1], "blocks_up": [1]},
    "UNETR": STOCK
    | {"img_size": "@crop_size", "feature_size": 2, "hidden_size": 12, "mlp_dim": 12, "num_heads": 2},
}


def ball(seed, shape=(40, 34, 5)):
    """An image and its labels. The ball is off-centre, so that no flip leaves it in place."""
    random = np.random.default_rng(seed)
    offsets = (np.moveaxis(np.indices(shape), 0, -1) - (15, 19, 1.5) - random.uniform(-1, 1, 3)) * SPACING
    radius = np.linalg.norm(offsets, axis=-1) / random.uniform(10, 13)
    labels = np.select([radius < 0.65, radius < 1], [20, 3]).astype(np.uint8)
    image = np.select([labels == 20, labels == 3], [900, 500], 100) + random.normal(0, 20, shape)
    return image.astype(np.int16), labels


def write_cases(folder, write=lambda path, values: write_nifti(path, values, SPACING), suffix=".nii.gz"):
    rows = []
    for seed, split in enumerate(["train"] * 4 + ["val"] * 2 + ["test"] * 3):
        rows.append((f"scan{seed}{suffix}", f"labels{seed}{suffix}", split))
        for name, values in zip(rows[-1], ball(seed), strict=False):
            write(folder / name, values)
    write_table(folder / "list.csv", ("image", "segmentation", "split"), rows)
    return folder / "list.csv"


def values_of(path):
    return np.asarray(nibabel.load(path).dataobj)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_cases(tmp_path_factory.mktemp("scans"))


@pytest.fixture(scope="module")
def trained(manifest):
    settings = {"structures": NAMES, "epochs": 60, "val_interval": 30, "learning_rate": 0.02}
    return train("segment_afpe", manifest.parent / "run", manifest=str(manifest), **settings)


@pytest.fixture(scope="module")
def results(trained):
    evaluate(trained, trained.root.parent / "results", report=True)
    return trained.root.parent / "results"


def segment(bundle, folder, *inputs):
    run("predict", bundle.root, *inputs, "--segmentations", folder, "--output", folder / "out.csv")
    return read_table(folder / "out.csv").rows


def test_scores_are_those_of_the_written_label_maps(results, manifest):
    rows, dices = read_table(results / "predictions.csv").rows, []
    for row in rows:
        written = nibabel.load(results / "segmentations" / row["segmentation"])
        true = nibabel.load(manifest.parent / row["id"].replace("scan", "labels"))
        np.testing.assert_array_equal(written.affine, true.affine)
        for name, value in NAMES.items():
            ours, theirs = (np.asarray(each.dataobj).ravel() == value for each in (written, true))
            dices.append(1 - distance.dice(ours, theirs))
            assert float(row[f"dice_{name}"]) == pytest.approx(dices[-1], abs=1e-5)
            assert float(row[f"pred_{name}_ml"]) == pytest.approx(ours.sum() * 0.0072, rel=1e-5)
            assert float(row[f"true_{name}_ml"]) == pytest.approx(theirs.sum() * 0.0072, rel=1e-5)
    metrics = read_json(results / "metrics.json")["metrics"]
    assert metrics["dice"]["value"] == pytest.approx(np.mean(dices), abs=1e-5)
    assert min(dices) > 0.7
    assert metrics["hd95"]["ci95"]
    assert "Contours" in (results / "report.html").read_text()


def test_the_kept_weights_give_the_recorded_validation_score(trained, tmp_path):
    dice = evaluate(trained, tmp_path, split="val")["metrics"]["dice"]["value"]
    assert dice == pytest.approx(trained.metadata["eval_metrics"]["val_dice"], abs=1e-6)


def test_evaluation_inference_and_predict_give_one_label_map(trained, results, manifest, tmp_path):
    scan, expected = manifest.parent / "scan8.nii.gz", values_of(results / "segmentations/scan8.nii.gz")
    infer(trained, scan, tmp_path / "a")
    segment(trained, tmp_path / "b", scan)
    np.testing.assert_array_equal(values_of(tmp_path / "a/segmentations/scan8.nii.gz"), expected)
    np.testing.assert_array_equal(values_of(tmp_path / "b/scan8.nii.gz"), expected)


@pytest.mark.parametrize("turn", [[[2, -1], [0, 1], [1, -1]], [[1, 1], [0, -1], [2, -1]]])
def test_the_stored_order_of_the_axes_makes_no_difference(trained, results, manifest, tmp_path, turn):
    nibabel.load(manifest.parent / "scan8.nii.gz").as_reoriented(turn).to_filename(tmp_path / "scan.nii")
    segment(trained, tmp_path, tmp_path / "scan.nii")
    expected = nibabel.load(results / "segmentations/scan8.nii.gz").as_reoriented(turn)
    np.testing.assert_array_equal(values_of(tmp_path / "scan.nii.gz"), expected.dataobj)
    np.testing.assert_allclose(nibabel.load(tmp_path / "scan.nii.gz").affine, expected.affine, atol=1e-5)


def test_a_dicom_series_gets_the_label_map_of_its_nifti(trained, results, tmp_path):
    segment(trained, tmp_path / "out", write_series(tmp_path / "series", ball(8)[0], SPACING, modality="MR"))
    expected = values_of(results / "segmentations/scan8.nii.gz")
    np.testing.assert_array_equal(values_of(tmp_path / "out/series.nii.gz"), expected)


def test_no_file_is_replaced_but_an_earlier_result_of_the_same_scan(trained, tmp_path):
    scans = [
        write_nifti(tmp_path / name / "ct.nii.gz", ball(seed)[0], SPACING) for seed, name in enumerate("ab")
    ]
    before = scans[0].read_bytes()
    for _ in range(2):
        rows = segment(trained, tmp_path / "a", *scans)
        assert [row["segmentation"] for row in rows] == ["ct_2.nii.gz", "ct_3.nii.gz"]
    assert scans[0].read_bytes() == before


def test_a_label_map_that_does_not_fit_is_refused_by_name(tmp_path):
    manifest = write_cases(tmp_path)
    write_nifti(tmp_path / "labels2.nii.gz", ball(2)[1][:30], (2, 2, 2))
    with pytest.raises(InputError, match=r"labels2\.nii\.gz"):
        train("segment_afpe", tmp_path / "run", manifest=str(manifest))


def test_unlabelled_voxels_count_neither_in_the_loss_nor_in_a_score(trained, results, tmp_path):
    output, target = torch.randn(1, 3, 4, 4, requires_grad=True), torch.arange(16).view(1, 1, 4, 4) % 3
    target[..., 2:] = 255
    loss = TaskLoss(trained.task)(output, target)
    loss.backward()
    assert not output.grad[..., 2:].any()
    assert output.grad[..., :2].all()

    def write(path, values):
        if values.dtype == np.uint8:
            values[:15] = 99
        write_nifti(path, values, SPACING)

    settings = {"manifest": str(write_cases(tmp_path, write)), "unlabelled": 99, "learning_rate": 1e-9}
    partial = train(
        "segment_afpe", tmp_path / "run", finetune_from=str(trained.root), structures=NAMES, **settings
    )
    evaluate(partial, tmp_path / "scores")
    row = read_table(tmp_path / "scores/predictions.csv").rows[-1]
    ours, theirs = values_of(tmp_path / "scores/segmentations/scan8.nii.gz")[15:], ball(8)[1][15:]
    assert float(row["dice_core"]) == pytest.approx(
        1 - distance.dice(ours.ravel() == 20, theirs.ravel() == 20)
    )


@pytest.mark.parametrize("layout", ["decathlon", "nnunet"])
def test_a_challenges_folder_is_enough(layout, tmp_path):
    suffix = "_0000" * (layout == "nnunet")
    for seed in range(10):
        image, labels = ball(seed)
        write_nifti(tmp_path / f"imagesTr/c{seed}{suffix}.nii.gz", image, SPACING)
        write_nifti(tmp_path / f"labelsTr/c{seed}.nii.gz", labels, SPACING)
    pairs = [{"image": f"./imagesTr/c{n}.nii.gz", "label": f"./labelsTr/c{n}.nii.gz"} for n in range(10)]
    listing = {
        "decathlon": {"labels": {"0": "background", "3": "shell", "20": "core"}, "training": pairs},
        "nnunet": {
            "labels": {"background": 0, **NAMES},
            "channel_names": {"0": "T1"},
            "file_ending": ".nii.gz",
        },
    }
    (tmp_path / "dataset.json").write_text(json.dumps(listing[layout]))
    cohort = load_label_maps(tmp_path)
    assert (cohort.task.outputs, cohort.task.values) == (("shell", "core"), (3, 20))
    [first] = [case for case in cohort.cases("all") if case.segmentation.name == "c0.nii.gz"]
    assert first.target == tuple((ball(0)[1] == value).sum() for value in (3, 20))


def test_pictures_train_and_get_a_png_of_their_own_size(tmp_path):
    def write(path, values):
        Image.fromarray((values[..., 1] // (4 if values.dtype == np.int16 else 1)).astype(np.uint8)).save(
            path
        )

    manifest = write_cases(tmp_path, write, ".png")
    settings = {"epochs": 60, "val_interval": 60, "learning_rate": 0.02, "batch_size": 4}
    flat = train("segment_afpe", tmp_path / "run", manifest=str(manifest), **settings)
    [row] = segment(flat, tmp_path / "out", tmp_path / "scan8.png")
    written = np.asarray(Image.open(tmp_path / "out/scan8.png"))
    assert (written == ball(8)[1][..., 1]).mean() > 0.9
    assert float(row["pred_20_px"]) == (written == 20).sum() > 0


@pytest.mark.parametrize("name", ["DynUNet", *STOCK_NETWORKS])
def test_a_stock_network_trains_and_predicts(name, manifest, tmp_path):
    settings = {"manifest": str(manifest), "epochs": 1, "stock": True}
    if name in STOCK_NETWORKS:
        settings |= {"network_def": {"_target_": name, **STOCK_NETWORKS[name]}, "slices": 16}
    bundle = train("segment_afpe", tmp_path / "run", *["baseline"] * (name == "DynUNet"), **settings)
    segment(bundle, tmp_path, manifest.parent / "scan8.nii.gz")
    assert values_of(tmp_path / "scan8.nii.gz").shape == (40, 34, 5)


def test_a_resumed_run_ends_with_the_same_weights(manifest, tmp_path):
    settings = {"manifest": str(manifest), "epochs": 3, "val_interval": 3}
    settings["imports"] = ["$import afpe_monai", "$import ignite"]
    whole = train("segment_afpe", tmp_path / "whole", **settings)
    stop = "$@train#trainer.add_event_handler(ignite.engine.Events.EPOCH_COMPLETED, @train#trainer.terminate)"
    halting = {"train#setup": [stop]}
    assert len(train("segment_afpe", tmp_path / "parts", **settings, **halting).history()) == 1
    for _ in range(2):
        parts = train("segment_afpe", tmp_path / "parts", resume=True, **settings, **halting)
    assert_same_weights(whole, parts)


@pytest.mark.parametrize("suffix", [".ts", ".onnx"])
@pytest.mark.slow
def test_export(trained, tmp_path, suffix):
    run("export", trained.root, "--output", tmp_path / f"model{suffix}")  # It compares the outputs itself.
    assert (tmp_path / f"model{suffix}").stat().st_size


def test_plan_picks_the_bundle_and_its_recipe_trains(manifest, tmp_path, capsys):
    run("plan", "--manifest", manifest, "--output", tmp_path / "plan.json")
    assert "segment_afpe" in capsys.readouterr().out
    planned = read_json(tmp_path / "plan.json")
    assert (planned["pixel_size"], planned["slices"], planned["image_size"]) == (1, 5, 32)
    bundle = train("segment_afpe", tmp_path / "run", tmp_path / "plan.json", manifest=str(manifest))
    assert bundle.task.values == (3, 20)


def test_study_and_compare_go_by_dice(manifest, results, tmp_path):
    settings = flags(tiny("segment_afpe", epochs=1, manifest=manifest, structures=NAMES))
    run(
        "study",
        "segment_afpe",
        "--encodings",
        "none",
        "--seeds",
        0,
        "--output",
        tmp_path / "study",
        *settings,
    )
    [(name, row)] = read_json(tmp_path / "study/study.json")["runs"].items()
    files = [results / "predictions.csv", tmp_path / f"study/runs/{name}/test/predictions.csv"]
    run("compare", *files, "--resamples", 20, "--output", tmp_path / "both")
    compared = read_json(tmp_path / "both/comparison.json")
    expected = [read_json(results / "metrics.json")["metrics"]["dice"], row["metrics"]["dice"]]
    assert [each["value"] for each in compared["runs"].values()] == pytest.approx(
        [each["value"] for each in expected], abs=1e-5
    )


def test_what_a_segmentation_cannot_give_is_refused(trained, manifest, tmp_path):
    scan, output = manifest.parent / "scan8.nii.gz", ("--output", tmp_path / "out.csv")
    assert "Leave out --heatmaps" in refusal("predict", trained.root, scan, "--heatmaps", tmp_path, *output)
    assert "does not segment" in refusal(
        "predict", "organ3d_afpe", scan, "--segmentations", tmp_path, *output
    )


@pytest.mark.parametrize("plane", [(20, 24), (97, 131), (60, 48), (9, 50), (1, 7)])
@pytest.mark.parametrize("crop", [(20, 24), (20, 24, 3)])
def test_labels_are_those_of_the_linearly_resized_logits(plane, crop):
    logits = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(1, 5, 20, 24, 3)), (0, 0, 2, 2, 0))
    zoom = (1, 1, plane[0] / 20, plane[1] / 24, 1)
    expected = ndimage.zoom(logits, zoom, order=1, mode="nearest", grid_mode=True).argmax(axis=1)
    labels = SegmentWindows(crop)(
        torch.from_numpy(logits), lambda image, spacing: image, spacing=torch.ones(1, 3), plane=plane
    )
    np.testing.assert_array_equal(labels, expected)


def train_heart(name, output, **settings):
    small = {key: value for key, value in tiny("segment_afpe").items() if key != "slices"}
    with unwrapped():
        run_bundle("training", config_file=configs(name, "train"), output_dir=str(output), **small | settings)
    return Bundle(output)


@pytest.mark.parametrize(("name", "unit"), [("heart_mr_afpe", "ml"), ("heart_echo_afpe", "px")])
def test_a_heart_trains_on_phantoms_of_its_own_kind(name, unit, tmp_path):
    trained = train_heart(name, tmp_path, epochs=1)
    assert (trained.synthetic, trained.task.unit) == (True, unit)


def test_a_recipe_that_does_not_crop_refuses_label_maps_of_several_sizes(tmp_path):
    with pytest.raises(InputError, match=r"differ in size.*Train segment_afpe"):
        train_heart("heart_echo_afpe", tmp_path, batch_size=8, **{"cohort#phantom_dims": 3})


def test_missing_heart_weights_are_explained_by_their_licence(manifest, tmp_path):
    shutil.copytree(Bundle.find("heart_mr_afpe").root, tmp_path / "heart", ignore=lambda *_: ["models"])
    message = refusal(
        "predict", tmp_path / "heart", manifest.parent / "scan8.nii.gz", "--output", tmp_path / "a.csv"
    )
    assert "CC BY-NC-SA 4.0" in message


@pytest.mark.parametrize("parent", ["heart_mr_afpe", "heart_echo_afpe"])
def test_fine_tuning_a_heart_to_other_labels_keeps_its_weights_and_licence(parent, manifest, tmp_path):
    settings = {"manifest": str(manifest), "finetune_from": parent, "learning_rate": 1e-9, "epochs": 1}
    tuned = train("segment_afpe", tmp_path / "run", stock=True, **settings)
    ours, theirs = torch.load(tuned.weights), torch.load(Bundle.find(parent).weights)
    torch.testing.assert_close(ours["down.1.0.weight"], theirs["down.1.0.weight"])
    assert len(ours["output.weight"]) == 3
    assert "CC BY-NC-SA 4.0" in (tuned.root / "docs/README.md").read_text()
    assert "CC BY-NC-SA 4.0" in (tuned.root / "LICENSE").read_text()
