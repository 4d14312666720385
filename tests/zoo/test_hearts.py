"""The two shipped heart bundles, on real data."""

import re

import nibabel
import numpy as np
import pydicom
import pytest
from nibabel.orientations import apply_orientation
from PIL import Image

from afpe_monai.analysis.predictions import read_predictions
from afpe_monai.cardiac.beats import area_length_volume
from afpe_monai.data.readers import read_video
from afpe_monai.data.scan import Scan
from afpe_monai.tables import read_table, write_table
from afpe_monai.workflow import Bundle
from afpe_monai.workflow.predictor import Predictor
from tests.data.readers.builders import write_mr_cine, write_nifti, write_video
from tests.hearts import SHORT_AXIS, real_beat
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
    [("heart_mr_afpe", "acdc", "dice", 0.92, 3), ("heart_echo_afpe", "camus", "dice_lv", 0.938, 5)],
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
def test_a_real_cine_gets_an_ef_and_a_lung_or_a_still_video_gets_none(real_data, tmp_path, caplog, capfd):
    lungs = sorted((real_data / "lung_ultrasound").rglob("*.mp4"))[::36]
    frame = np.asarray(Image.open(real_data / "camus/images/001_4CH_ED.png").convert("L"))
    still = write_video(tmp_path / "still.avi", np.stack([frame] * 40), fps=30)
    cine, *others = predict("heart_echo_afpe", tmp_path, real_data / "dicom/echo_cine_ybr.dcm", still, *lungs)
    assert 40 < float(cine["pred_ef"]) < 80
    assert {path.name for path in tmp_path.glob("echo_cine_ybr.*")} == {
        f"echo_cine_ybr.{ending}" for ending in ("nii.gz", "beats.csv", "volume.png", "contours.mp4")
    }
    assert (caplog.text or "".join(capfd.readouterr())).count("ultrasound region exceeds") == 1
    assert len(others) == 5
    assert all(not row["pred_ef"] and row["note"].startswith("No EF") for row in others)


@pytest.mark.slow
def test_an_echo_keeps_its_ef_with_a_black_border_and_with_the_apex_down(real_data):
    frames = read_video(real_data / "dicom/echo_cine_ybr.dcm")[0].numpy()
    forms = (frames, np.pad(frames, [(0, 0), (120, 120), (160, 160)]), frames[:, ::-1])
    found = Predictor("heart_echo_afpe").predict([Scan.from_array(each, frame_rate=30) for each in forms])
    plain, padded, flipped = found.predicted[:, 0]
    assert [padded, flipped] == pytest.approx([plain] * 2, abs=0.5)
    assert (found.label_maps[2][:, ::-1] == found.label_maps[0]).mean() > 0.999


def test_the_echo_card_states_how_far_its_formula_lies_above_the_published_ef(real_data):
    def ml(name, phase):
        return area_length_volume(
            np.asarray(Image.open(real_data / f"camus/labels/{name}_4CH_{phase}.png")) == 1, (1, 1)
        )

    excess = [
        100 * (1 - ml(row["patient_id"], "ES") / ml(row["patient_id"], "ED")) - float(row["ef"])
        for row in read_table(real_data / "camus/patients.csv").rows
    ]
    assert (
        f"{np.mean(excess):.1f} points above"
        in (Bundle.find("heart_echo_afpe").root / "docs/README.md").read_text()
    )


def test_the_mr_card_says_for_which_scans_its_intervals_hold():
    card = (Bundle.find("heart_mr_afpe").root / "docs/README.md").read_text()
    assert re.search(r"intervals[^.]* hold only for scans like the validation set", card)


@pytest.mark.slow
def test_what_is_no_whole_beating_heart_gets_a_label_map_and_no_number(real_data, tmp_path):
    (ed, es), spacing = real_beat(real_data)
    labels, _ = real_beat(real_data, "labels")
    stacks = {
        "one_slice": ed[..., 4:5],
        "one_slices_cine": np.stack([ed, es, ed], axis=-1)[:, :, 4:5],
        "frames_as_slices": np.stack([ed[..., 4]] * 3 + [es[..., 4]] * 4 + [ed[..., 4]] * 3, axis=-1),
        "basal_half": ed[..., :5],
        "apical_half": ed[..., 5:],
        "two_contrasts": np.stack([ed, ed**0.7], axis=-1),
        "time_before_slices": np.stack([ed, es], axis=2),
        "label_map": labels[0],
    }
    for name, stack in stacks.items():
        write_nifti(tmp_path / f"in/{name}.nii", stack, spacing)
    for name, wrong in {"unit": (1, 1, 1), "cm": spacing / 10, "m": spacing / 1000}.items():
        write_nifti(tmp_path / f"in/{name}.nii", ed, wrong)
    for echo, stack in enumerate((ed, es), start=1):
        tags = {"first_number": echo, "SeriesInstanceUID": "1.2", "EchoTime": echo}
        write_mr_cine(tmp_path / "in/echoes", stack[None], spacing=spacing, **tags)
    others = ("forms/mr_abdomen.nii.gz", "nifti/ct_abdomen.nii.gz", "dicom/ct_abdomen")
    rows = predict("heart_mr_afpe", tmp_path / "out", tmp_path / "in", *(real_data / name for name in others))
    assert len(rows) == 15
    for row in rows:
        assert not any(
            cell for name, cell in row.cells.items() if name.startswith(("pred_", "low_", "high_"))
        )
        assert row["note"]
    assert all((tmp_path / "out" / row["segmentation"]).is_file() for row in rows[:12])


def test_a_study_folder_in_a_manifest_gives_its_cines_indexed_table(real_data, tmp_path, capsys):
    beat, spacing = real_beat(real_data)
    study, tags = tmp_path / "study", {"PatientSize": 1.8, "PatientWeight": 60}
    write_mr_cine(study, beat, "file by slice", True, spacing, SHORT_AXIS, step_ms=300, **tags)
    write_mr_cine(study, beat[..., :1], in_folders=True, first_number=40)
    write_table(tmp_path / "list.csv", ("image", "weight"), [("study", 80)])
    [row] = predict("heart_mr_afpe", tmp_path / "out", "--manifest", tmp_path / "list.csv")
    assert float(row["pred_ef"]) == pytest.approx(22.9, abs=4)  # These are the labels'.
    assert float(row["pred_lv_edv_ml_m2"]) == pytest.approx(291 / 2, rel=0.08)
    assert read_predictions(tmp_path / "out/out.csv").extras["low"][0, 2] == pytest.approx(
        float(row["low_lv_ml"])
    )
    assert re.search(rf"left, per m² +{float(row['pred_lv_edv_ml_m2']):.1f} ", capsys.readouterr().out)
    assert {path.name for path in tmp_path.glob("out/study.*")} == {
        f"study.{ending}" for ending in ("nii.gz", "scan.nii.gz", "overlay.png", "volumes.csv", "volume.png")
    }


@pytest.mark.slow
def test_a_scanners_cine_gives_a_short_table(real_data, tmp_path, capfd):
    [row] = predict("heart_mr_afpe", tmp_path, real_data / "sunnybrook/cine")
    assert len("".join(capfd.readouterr()).splitlines()) < 20
    assert float(row["pred_ef"]) == pytest.approx(26.1, abs=5)  # by the experts' contours
    curve = read_table(tmp_path / "cine.volumes.csv").rows
    assert len(curve) == 20
    assert 0.2 < float(curve[int(float(row["pred_es_frame"]))]["seconds"]) < 0.4
    labels = np.asarray(nibabel.load(tmp_path / "cine.nii.gz").dataobj)
    grid = np.linalg.inv(nibabel.load(tmp_path / "cine.nii.gz").affine)
    for contour in (real_data / "sunnybrook/contours").glob("*-icontour-*"):
        number = int(contour.name.split("-")[2])
        corner = pydicom.dcmread(real_data / f"sunnybrook/cine/{number}.dcm").ImagePositionPatient
        index = round((grid @ [-corner[0], -corner[1], corner[2], 1])[2])
        assert (labels[..., index, (number - 1) % 20] == 3).any(), contour.name


@pytest.mark.parametrize(
    "order", [[[0, 1], [1, 1], [2, -1]], [[1, -1], [0, 1], [2, 1]], [[2, 1], [0, -1], [1, -1]]]
)
def test_a_stack_gets_one_label_map_however_its_voxels_are_stored(real_data, patient, order):
    ed, predictor = volume(real_data, patient, "ED"), Predictor("heart_mr_afpe")
    voxels, spacing = ed.get_fdata(), np.array(ed.header.get_zooms())
    moved = Scan.from_array(apply_orientation(voxels, order), spacing[np.argsort(np.array(order)[:, 0])])
    first, second = predictor.predict([Scan.from_array(voxels, spacing), moved]).label_maps
    assert np.count_nonzero(apply_orientation(first, order) != second) < 0.003 * np.count_nonzero(first)
