"""What a trained bundle says about itself is true: its terms, its methods, its caveats and its scaling."""

import shutil

import numpy as np
import pytest
from huggingface_hub import ModelCard

from afpe_monai import InputError, Predictor
from afpe_monai.bundle.writing import describe_training
from afpe_monai.files import read_json
from afpe_monai.workflow import Bundle
from tests.data.readers.builders import write_nifti
from tests.runs import evaluate, train
from tests.zoo.commands import run, snapshot

APACHE = (Bundle.find("segment_afpe").root / "LICENSE").read_text()
UNSTATED = "The terms of the training data were not stated"


def write_balls(folder, count=6):
    """CT of a ball of −550 HU in lung of −850."""
    ball = ((np.indices((24, 24, 6)).T - [12, 12, 3]) ** 2 @ [1, 1, 9]).T < 40
    for row in range(count):
        noise = np.random.default_rng(row).normal(0, 10, ball.shape)
        write_nifti(
            folder / f"{row}.nii", (np.where(ball, -550, -850) + noise).astype(np.int16), (1.25, 1.25, 4)
        )
        write_nifti(folder / f"{row}_seg.nii", ball.astype(np.uint8), (1.25, 1.25, 4))
    rows = [f"{row}.nii,{row}_seg.nii" for row in range(count)]
    (folder / "list.csv").write_text("\n".join(["image,segmentation", *rows]))
    return str(folder / "list.csv")


@pytest.fixture(scope="module")
def balls(tmp_path_factory):
    return write_balls(tmp_path_factory.mktemp("data") / "acdc")


@pytest.fixture(scope="module")
def segmenter(balls, tmp_path_factory):
    return train("segment_afpe", tmp_path_factory.mktemp("run"), manifest=balls, epochs=1)


def terms(bundle, folder):
    """The hub's header, and the start of LICENSE, which the card must repeat."""
    run("pack", bundle.root, "--output", folder / "dist", "--name", "mine", "--version", "1.0.0")
    card = ModelCard.load(folder / "dist/huggingface/mine_v1.0.0/README.md")
    text = (bundle.root / "LICENSE").read_text()
    assert text.endswith(APACHE)
    stated = text.removesuffix(APACHE)
    assert all(line in card.text for line in stated.split("\n\n")[:-2])
    shutil.rmtree(folder / "dist")
    return card.data.license, stated


def test_the_window_of_inference_is_the_fitted_one(segmenter, balls):
    low, high = read_json(segmenter.config("inference"))["window"]
    assert -1100 < low < -850
    assert -550 < high < -300
    image = Predictor(segmenter.root).prepare(balls.replace("list.csv", "0.nii"))["image"]
    assert image[0, 0, 12, 12, 3] - image[0, 0, 1, 1, 3] == pytest.approx(
        300 / (high - low) * 255 / 64, abs=0.4
    )


def test_unstated_terms_are_not_apache(segmenter, tmp_path):
    header, stated = terms(segmenter, tmp_path)
    assert header != "apache-2.0"
    assert stated.startswith(UNSTATED)


def test_a_heart_config_takes_its_terms_from_the_setting_and_not_from_a_folders_name(balls, tmp_path):
    settings = {"manifest": balls, "structures": {"ball": 1}, "epochs": 1}
    own = train("heart_mr_afpe", tmp_path / "own", **settings)
    assert "CC BY" not in terms(own, tmp_path)[1]
    stated = train("heart_mr_afpe", tmp_path / "stated", data_licence="CC BY 4.0", **settings)
    header, text = terms(stated, tmp_path)
    assert (header, "under CC BY 4.0" in text, UNSTATED in text) == ("cc-by-4.0", True, False)

    other = ["--manifest", write_balls(tmp_path / "other")]
    run("train", stated.root, *other, "--output", tmp_path / "again", "--resamples", 20, "--report", False)
    assert terms(Bundle(tmp_path / "again"), tmp_path) == terms(own, tmp_path)


def test_stated_terms_do_not_hide_a_parents_unstated_ones(segmenter, balls, tmp_path):
    settings = {"finetune_from": str(segmenter.root), "data_licence": "CC0 1.0", "epochs": 1}
    header, text = terms(train("segment_afpe", tmp_path / "run", manifest=balls, **settings), tmp_path)
    assert (header, "under unstated terms and CC0 1.0" in text) == ("other", True)


def test_a_hearts_weights_bring_their_pixel_size_and_their_terms(balls, tmp_path):
    settings = {"manifest": balls, "finetune_from": "heart_mr_afpe", "stock": True, "epochs": 1}
    with pytest.raises(InputError, match=r"trained with pixel_size 1\.5"):
        train("segment_afpe", tmp_path / "run", pixel_size=1.25, **settings)
    tuned = train("segment_afpe", tmp_path / "run", **settings)
    assert [read_json(tuned.config(name))["pixel_size"] for name in ("train", "inference")] == [1.5, 1.5]
    header, text = terms(tuned, tmp_path)
    assert (header, "under CC BY-NC-SA 4.0" in text, UNSTATED in text) == ("cc-by-nc-sa-4.0", True, True)
    assert "ACDC" in (tuned.root / "docs/data_license.txt").read_text()

    train("segment_afpe", tuned.root, manifest=balls, overwrite=True, epochs=1)
    assert not any(b"CC BY-NC" in content for content in snapshot(tuned.root).values())


@pytest.mark.parametrize("name", ["heart_mr_afpe", "heart_echo_afpe"])
def test_shipped_weights_have_a_methods_paragraph(name):
    bundle = Bundle.find(name)
    assert f"Epoch {bundle.facts['best_epoch']} " in describe_training(bundle)


def test_the_methods_claim_no_patients_where_none_are_known(segmenter):
    assert "The split was drawn by case, since no patients were known." in describe_training(segmenter)


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    """Scans in folders with their patients' names. Each header contradicts itself, and one label is empty."""
    folder, rows = tmp_path_factory.mktemp("Clinic") / "Hospital", []
    for row in range(16):
        values = np.random.default_rng(row).integers(0, 255, (8, 8, 8), dtype=np.uint8)
        mirrored = {"qform_code": 1, "pixdim": [-1, 0.5, 0.8, 2.5, 1, 1, 1, 1]}
        write_nifti(folder / f"Smith_{row}/Smith.nii", values, **mirrored)
        cells = [
            f"Smith_{row}/Smith.nii",
            f"Smith {row}" if row else "NA",
            str(row // 4 % 2),
            str(row // 8) * (row != 5),
        ]
        rows.append(",".join([*cells, ("train", "train", "val", "test")[row % 4]]))
    (folder / "list.csv").write_text("\n".join(["image,patient,mass,edema,split", *rows]))
    return folder / "list.csv"


def test_each_caveat_of_training_reaches_the_report_and_no_name_does(named, tmp_path, capfd):
    trained = train("organ3d_afpe", tmp_path / "run", manifest=str(named), epochs=1)
    printed = "".join(capfd.readouterr())
    header, *rows = named.read_text().splitlines()
    (tested := named.with_name("tested.csv")).write_text("\n".join([header, *rows[3::4]]))
    evaluate(trained, tmp_path / "out", manifest=str(tested), report=True)
    report = (tmp_path / "out/report.html").read_text()
    for caveat in ("1 of 16 cases have no patient", "disagree on left and right", " unknown."):
        assert caveat in printed
        assert caveat in report
    assert "The split came with the data." in report
    assert "drawn by" not in describe_training(trained)

    run("pack", trained.root, "--output", tmp_path / "dist")
    public = [*snapshot(tmp_path / "dist/huggingface").values(), trained.config("metadata").read_bytes()]
    for content in (*public, report.encode(), (tmp_path / "out/metrics.json").read_bytes()):
        assert not any(word in content for word in (b"Smith", b"Hospital", b"Clinic"))


def test_the_methods_name_the_optimizers_own_rate_and_a_split_that_was_half_given(named, tmp_path):
    (half := named.with_name("half.csv")).write_text(named.read_text().replace(",val", ",train"))
    settings = {"manifest": str(half), "targets": "mass", "epochs": 1, "optimizer#lr": 0.007}
    methods = describe_training(train("organ3d_afpe", tmp_path, **settings))
    assert "a peak learning rate of 0.007" in methods
    assert "The test split was given, and the rest was split by patient" in methods
