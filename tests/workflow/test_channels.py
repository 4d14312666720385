"""Several channels, and a decided intensity, from a manifest to an export."""

import numpy as np
import pytest
import torch
from PIL import Image

from afpe_monai import InputError, Predictor, load_bundle
from afpe_monai.analysis.predictions import read_predictions
from afpe_monai.cli import main
from afpe_monai.files import read_json
from tests.data.readers.builders import write_nifti
from tests.runs import evaluate, infer, train


def write_pairs(folder, count=24):
    """A CT, and an MR of the same region on a grid half as fine."""
    random, rows = np.random.default_rng(0), ["ct,mr,label"]
    for row in range(count):
        write_nifti(folder / f"ct{row}.nii", random.normal(0, 300, (16, 12, 6)).astype(np.int16), (1, 1, 4))
        write_nifti(folder / f"mr{row}.nii", random.uniform(0, 3000, (8, 6, 6)).astype(np.int16), (2, 2, 4))
        rows.append(f"ct{row}.nii,mr{row}.nii,{'ab'[row % 2]}")
    (folder / "list.csv").write_text("\n".join(rows))
    return folder / "list.csv"


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs"))


@pytest.fixture(scope="module")
def trained(manifest):
    settings = {"manifest": str(manifest), "channels": ["ct", "mr"], "image_size": [8, 12, 6]}
    return train("organ3d_afpe", manifest.with_name("run"), **settings)


def test_the_bundle_records_its_channels_and_how_each_is_scaled(trained):
    image = trained.metadata["network_data_format"]["inputs"]["image"]
    assert (image["channel_def"], image["spatial_shape"]) == ({"0": "ct", "1": "mr"}, [8, 12, 6])
    for name in ("train", "inference"):
        assert read_json(trained.config(name))["intensity"] == ["hu", "percentile"]


def test_predict_takes_a_manifest_without_labels(trained, manifest, tmp_path):
    evaluate(trained, tmp_path / "out")
    scored = read_predictions(tmp_path / "out" / "predictions.csv")
    new = manifest.with_name("new.csv")
    new.write_text("\n".join(["mr,ct", *(f"{name.replace('ct', 'mr')},{name}" for name in scored.ids)]))
    main(["predict", str(trained.root), "--manifest", str(new), "--output", str(tmp_path / "new.csv")])
    np.testing.assert_allclose(read_predictions(tmp_path / "new.csv").predicted, scored.predicted, atol=1e-5)


def test_one_file_is_refused_where_two_are_needed(trained, manifest, tmp_path):
    with pytest.raises(InputError, match=r"has 1 channel\(s\), but the bundle takes 2"):
        infer(trained, manifest.with_name("ct0.nii"), tmp_path)


@pytest.mark.parametrize("suffix", [".ts", ".onnx"])
@pytest.mark.slow
def test_the_export_takes_both_channels(trained, suffix, tmp_path):
    main(["export", str(trained.root), "--output", str(file := tmp_path / f"model{suffix}")])
    image = torch.randn(2, 2, 8, 12, 6)
    if suffix == ".ts":
        output = torch.jit.load(file)(image)
    else:
        session = pytest.importorskip("onnxruntime").InferenceSession(file)
        output = torch.from_numpy(session.run(None, {"image": image.numpy()})[0])
    torch.testing.assert_close(
        output, load_bundle(trained.root)(image) / trained.temperature, atol=1e-4, rtol=1e-4
    )


def test_a_4d_file_gives_channels_without_a_setting(tmp_path):
    random = np.random.default_rng(0)
    for row in range(20):
        write_nifti(tmp_path / f"{row}.nii", random.uniform(0, 3000, (8, 8, 4, 3)).astype(np.int16))
    (tmp_path / "list.csv").write_text(
        "\n".join(["image,label", *(f"{i}.nii,{'ab'[i % 2]}" for i in range(20))])
    )
    trained = train("organ3d_afpe", tmp_path / "run", manifest=str(tmp_path / "list.csv"), epochs=1)
    assert load_bundle(trained.root).in_channels == 3
    assert (
        len(train("organ3d_afpe", trained.root, manifest=str(tmp_path / "list.csv"), resume=True).history())
        == 2
    )


def test_a_model_of_mr_never_takes_a_new_file_for_ct(manifest, tmp_path):
    trained = train("organ3d_afpe", tmp_path / "run", manifest=str(manifest), channels="mr", targets="label")
    values = np.random.default_rng(1).uniform(0, 2000, (8, 8, 8)).astype(np.float32)
    files = [write_nifti(tmp_path / f"{shift}.nii", values - shift) for shift in (0, 1000)]
    predictor = Predictor(trained.root)
    plain, shifted = (predictor.prepare(case)["image"] for case in predictor.find_cases(files))
    torch.testing.assert_close(plain, shifted, atol=0.02, rtol=0)


def test_colour_is_kept_where_the_training_images_have_it(tmp_path):
    disc = ((np.indices((28, 28)) - 14) ** 2).sum(axis=0)[..., None] < 50
    for row in range(12):  # The two colours are equally bright.
        pixels = np.where(disc * (row % 2), (200, 70, 90), (90, 126, 90)) + row
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{row}.png")
    (tmp_path / "list.csv").write_text(
        "\n".join(["image,label", *(f"{i}.png,{'ab'[i % 2]}" for i in range(12))])
    )
    trained = train("chestx_afpe", tmp_path / "run", manifest=str(tmp_path / "list.csv"), epochs=1)
    predictor = Predictor(trained.root)
    image = predictor.prepare(tmp_path / "1.png")["image"][0]
    assert (image[:, 14, 14] - image[:, 0, 0]).round(decimals=3).sign().tolist() == [1, -1, 0]
    assert np.isfinite(predictor.predict(tmp_path / "1.png").predicted).all()


@pytest.mark.parametrize(("name", "size"), [("chestx_afpe", [28, 14]), ("echonet_afpe", [16, 8])])
def test_images_and_videos_take_a_size_for_each_axis(name, size, tmp_path):
    trained = train(name, tmp_path / "run", image_size=size, epochs=1)
    assert trained.metadata["network_data_format"]["inputs"]["image"]["spatial_shape"][-2:] == size
    with pytest.raises(InputError, match="size must be one positive whole number, or 2 of them"):
        train(name, tmp_path / "other", image_size=[8, 8, 8])
