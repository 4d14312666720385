"""The two shipped heart bundles, on real data."""

import nibabel
import numpy as np
import pytest
from PIL import Image

from afpe_monai.analysis.predictions import read_predictions
from afpe_monai.tables import read_table, write_table
from afpe_monai.workflow import Bundle
from tests.data.readers.builders import write_video
from tests.runs import evaluate
from tests.zoo.commands import run

PATIENT = "acdc/{}/{}_{}.nii.gz"


def predict(bundle, folder, *inputs):
    run("predict", bundle, *inputs, "--segmentations", folder, "--output", folder / "out.csv")
    return read_table(folder / "out.csv").rows


@pytest.fixture(scope="module")
def patient(real_data):
    return next(row for row in read_table(real_data / "acdc/patients.csv").rows if row["split"] == "val")


def volume(real_data, patient, phase, part="images"):
    return nibabel.load(real_data / PATIENT.format(part, patient["patient_id"], phase))


@pytest.mark.parametrize(
    ("name", "data", "metric", "least", "ef_error"),
    [("heart_mr_afpe", "acdc", "dice", 0.90, 3.5), ("heart_echo_afpe", "camus", "dice_lv", 0.925, 6)],
)
@pytest.mark.slow
def test_the_shipped_weights_reach_their_stated_scores(
    real_data, tmp_path, name, data, metric, least, ef_error
):
    record = evaluate(Bundle.find(name), tmp_path, dataset_dir=str(real_data / data), segmentations="$None")
    assert record["metrics"][metric]["value"] >= least
    assert record["ejection_fraction"]["mae"] <= ef_error


def test_a_cine_in_another_axis_order_and_intensity_gives_the_patients_ef(real_data, patient, tmp_path):
    ed, es = (volume(real_data, patient, phase) for phase in ("ED", "ES"))
    cine = 7.5 * np.stack([each.get_fdata() for each in (es, ed, es)], axis=-1)
    stored = nibabel.Nifti1Image(cine.astype(np.float32), np.diag([*ed.header.get_zooms(), 1]))
    stored.as_reoriented([[2, 1], [0, -1], [1, 1]]).to_filename(tmp_path / "cine.nii")
    [row] = predict("heart_mr_afpe", tmp_path / "out", tmp_path / "cine.nii")
    assert float(row["pred_ef"]) == pytest.approx(float(patient["ef"]), abs=6)
    assert float(row["pred_lv_ml"]) == pytest.approx(float(patient["lv_ed_ml"]), rel=0.08)
    assert "ED is time 1" in row["note"]
    assert nibabel.load(tmp_path / "out/cine.nii.gz").shape == nibabel.load(tmp_path / "cine.nii").shape


def test_a_heart_is_found_at_any_angle(real_data, patient, tmp_path):
    ed = volume(real_data, patient, "ED")
    turned = np.rot90(ed.get_fdata(), 2)[::-1].swapaxes(0, 1)
    nibabel.Nifti1Image(turned, np.diag([*ed.header.get_zooms(), 1])).to_filename(tmp_path / "turned.nii")
    [row] = predict("heart_mr_afpe", tmp_path / "out", tmp_path / "turned.nii")
    assert float(row["pred_lv_ml"]) == pytest.approx(float(patient["lv_ed_ml"]), rel=0.08)


def test_evaluate_scores_every_listed_scan_and_then_its_own_label_maps_alike(real_data, patient, tmp_path):
    name, listed = patient["patient_id"], ("--manifest", tmp_path / "list.csv", "--report", False)
    rows = [
        [name, *(real_data / PATIENT.format(part, name, phase) for part in ("images", "labels"))]
        for phase in ("ED", "ES")
    ]
    write_table(tmp_path / "list.csv", ("patient_id", "image", "segmentation"), rows)
    run("evaluate", "heart_mr_afpe", *listed, "--output", tmp_path / "model")
    ours = read_predictions(tmp_path / "model/predictions.csv")
    assert ours.measures["dice"].shape == (2, 3)
    assert ours.measures["dice"].min() > 0.7
    [ef] = read_predictions(tmp_path / "model/ejection_fraction/predictions.csv").true
    assert ef == pytest.approx(float(patient["ef"]), abs=0.1)
    for output, folder in {
        "again": tmp_path / "model/segmentations",
        "true": real_data / "acdc/labels",
    }.items():
        run("evaluate", "--label-maps", folder, *listed, "--output", tmp_path / output)
    again, true = (read_predictions(tmp_path / name / "predictions.csv") for name in ("again", "true"))
    for metric, best in {"dice": 1, "surfacedice": 1, "hd95": 0}.items():
        np.testing.assert_allclose(again.measures[metric], ours.measures[metric])
        assert (true.measures[metric] == best).all()


@pytest.mark.slow
def test_a_real_cine_gets_an_ef_and_a_lung_or_a_still_video_gets_none(real_data, tmp_path):
    lungs = sorted((real_data / "lung_ultrasound").rglob("*.mp4"))[::36]
    frame = np.asarray(Image.open(real_data / "camus/images/001_4CH_ED.png").convert("L"))
    still = write_video(tmp_path / "still.avi", np.stack([frame] * 40), fps=30)
    cine, *others = predict("heart_echo_afpe", tmp_path, real_data / "dicom/echo_cine_ybr.dcm", still, *lungs)
    assert 40 < float(cine["pred_ef"]) < 80
    assert {path.name for path in tmp_path.glob("echo_cine_ybr.*")} == {
        f"echo_cine_ybr.{ending}" for ending in ("nii.gz", "beats.csv", "volume.png", "contours.mp4")
    }
    assert len(others) == 5
    assert all(not row["pred_ef"] and row["note"].startswith("No EF") for row in others)
