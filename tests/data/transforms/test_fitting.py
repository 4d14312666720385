import json
from dataclasses import replace

import numpy as np
import pytest
from monai.transforms import Compose
from PIL import Image

from afpe_monai import InputError
from afpe_monai.data import CachedCases, Scan, fit_preprocessing
from afpe_monai.data import transforms as t
from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.dataset import Preprocessor
from afpe_monai.data.geometry import source_indices
from afpe_monai.tasks import Regression, Segmentation
from tests.data.readers.builders import write_nifti
from tests.data.transforms.test_scaling import OTHER_SCALES, body, ramp, ringing_mr

AUTO = {"intensity": "auto", "window": "auto", "value_range": None}
BALL = np.linalg.norm(np.indices((24, 24, 24)) - 11.5, axis=0) < 4
TASK = Segmentation(("ball",), (1,))
VOXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 8)).astype(np.int16)


def fit(scans, settings=AUTO, kind="volume", task=None, **fields):
    cases = [
        scan if isinstance(scan, Case) else Case(scan, id=f"case{row}") for row, scan in enumerate(scans)
    ]
    cohort = Cohort("own", task or Regression(("y",)), {"train": cases}, **fields)
    return json.loads(json.dumps(fit_preprocessing(kind, cohort, settings)))


def volumes(*arrays, **options):
    return [Scan.from_array(array, 1, **options) for array in arrays]


def prepare(case, *steps):
    return Preprocessor(Compose(steps))(case if isinstance(case, Case) else Case(case))["image"]


@pytest.mark.parametrize(("modality", "has_window"), [("CT", True), ("MR", False)])
def test_the_log_names_a_window_only_where_it_is_used(caplog, modality, has_window):
    with caplog.at_level("INFO"):
        fit(volumes(body(), modality=modality))
    assert "intensity" in caplog.text
    assert ("window [" in caplog.text) == has_window


def test_a_2d_nifti_file_is_read_as_an_image_without_being_told(tmp_path):
    scan = Scan.read(write_nifti(tmp_path / "frame.nii", VOXELS[0]))
    assert scan.kind == "radiograph"
    np.testing.assert_array_equal(scan.voxels[0], VOXELS[0].T)


def test_a_model_of_whole_ct_takes_no_dim_8_bit_scan_for_soft_tissue():
    steps = t.LoadScand("volume"), t.WindowVolumed(**fit(volumes(body())))
    with pytest.raises(t.UnfitInput, match="the model takes CT"):
        prepare(*volumes(ramp(20, 140).round()), *steps)


def ball_in(ball, surroundings):
    values = np.full(BALL.shape, -1000.0)
    values[2:-2, 2:-2, 2:-2], values[4:-4, 4:-4, 4:-4], values[BALL] = 40, surroundings, ball
    return Scan.from_array(values, 1)


@pytest.mark.parametrize(("ball", "surroundings"), [(-550, -850), (1200, 400), (40, 140)])
def test_a_segmentations_window_spans_its_structures_and_their_surroundings(ball, surroundings):
    case = Case(scan := ball_in(ball, surroundings), segmentation=scan.like(BALL))
    steps = t.LoadScand("volume"), t.WindowVolumed(**fit([case], task=TASK)), t.ToStackd(1, [24, 24], TASK)
    grey = prepare(case, *steps)[0].float()
    # The two values, with a tenth of their distance on either side.
    assert abs(grey[12, 12, 12] - grey[12, 12, 5]) == pytest.approx(255 / 1.2, abs=1)


def test_a_classifiers_window_loses_no_tissue_on_the_way_through_the_cache():
    scans = [ball_in(-550, -850), ball_in(1200, 400), ball_in(43, 40)]
    fitted = fit(scans)
    assert fitted["window"] == [-1000, 1200]
    steps = [t.LoadScand("volume"), t.WindowVolumed(**fitted), t.Resized(12)]
    cases = CachedCases([Case(scan, (0.0,)) for scan in scans], steps, [], memory_budget=1)
    assert cases.find_problems() == []
    hu = np.array([cases.cached_image(row)[0, 6, 6, [6, 3]].float() for row in range(3)]) / 255 * 2200 - 1000
    assert hu[:, 0] == pytest.approx([-550, 1200, 43], abs=1.5)
    assert hu[2, 0] - hu[2, 1] == pytest.approx(3, abs=1)  # A byte would hold 8.6 HU.


def test_a_wide_window_of_a_stored_model_still_gives_bytes():
    image = prepare(
        ball_in(43, 40), t.LoadScand("volume"), t.WindowVolumed((-1000, 1200), "hu"), t.Resized(24)
    )
    assert image[0, 12, 12, 12] == round(1043 / 2200 * 255)


def test_a_chest_cts_lungs_are_not_black(real_data):
    folder = real_data / "forms" / "slicer"
    case = Case(folder / "CTChest4.nrrd", segmentation=folder / "Segmentation.seg.nrrd")
    task = Segmentation(("right lung", "left lung"), (5, 6))
    steps = t.LoadScand("volume"), t.WindowVolumed(**fit([case], task=task)), t.ToStackd(3, [8, 8], task)
    sample = Preprocessor(Compose(steps))(case)
    assert (sample["image"].as_tensor()[sample["label"] > 0] > 0).float().mean() > 0.99


def test_windowed_arrays_keep_the_abdominal_window():
    assert fit([ramp(0, 255)]) == {"intensity": "by_file", "window": [-160, 240], "value_range": None}


def test_only_what_is_present_and_open_is_fitted():
    assert fit(volumes(body()), {"intensity": "hu", "window": [0, 80], "pixel_size": 2}) == {}


@pytest.mark.parametrize(
    ("scans", "choice"),
    [
        ([ramp(-1000, 900), ramp(-200, 300), ramp(20, 80)], "hu"),
        ([ramp(0, 1500), ringing_mr(), ramp(0, 200)], "percentile"),
        ([ramp(0, 254), ramp(30, 255)], "percentile"),
        ([ramp(-50, 300).clip(0, 255)] * 2, "as_is"),
        ([ramp(0, 90), ramp(100, 255)], "as_is"),
        ([ramp(0, 0.4, whole=False), ramp(0, 1, whole=False)], "unit"),
    ],
)
def test_the_intensity_suits_the_usable_training_scans(scans, choice, tmp_path):
    fitted = fit([*volumes(*scans, ramp(0, 0)), tmp_path / "missing.nii"])
    assert fitted["intensity"] == choice
    for scan in volumes(*scans):
        assert prepare(scan, t.LoadScand("volume"), t.WindowVolumed(**fitted)).max() > 0


def test_the_data_sets_modalities_decide_the_intensity():
    scans = volumes(np.stack([ramp(400, 1200), ramp(-500, 900)], axis=-1))
    assert fit(scans)["intensity"] == ["percentile", "hu"]
    assert fit(scans, modalities=("CT", "MR"))["intensity"] == ["hu", "percentile"]


def test_training_scans_in_and_out_of_hu_are_refused():
    with pytest.raises(InputError, match="different scales: case0 holds CT in Hounsfield units, and case1"):
        fit(volumes(body(), body() + 1024))


def test_a_model_of_8_bit_cardiac_mr_takes_a_scanners_values(real_data):
    fitted = fit(sorted((real_data / "acdc" / "images").iterdir())[:6])
    assert fitted["intensity"] == "percentile"
    steps = t.LoadScand("volume"), t.WindowVolumed(**fitted)
    assert prepare(real_data / "forms" / "mr_abdomen.nii.gz", *steps).max() == 255
    with pytest.raises(t.UnfitInput, match="trained on no CT"):
        prepare(real_data / "dicom" / "ct_abdomen", *steps)


@pytest.mark.parametrize("values", [body(), ramp(400, 1200)], ids=["with air", "bone alone"])
def test_a_model_takes_scans_like_its_own_and_no_other_scale(values):
    fitted = fit(volumes(values), AUTO | {"intensity": "hu"})
    steps = t.LoadScand("volume"), t.WindowVolumed(intensity="hu", **fitted)
    assert prepare(*volumes(values + 20), *steps).max() == 255
    for change, _ in OTHER_SCALES.values():
        with pytest.raises(InputError, match=r"the model takes CT|is blank"):
            prepare(*volumes(change(values)), *steps)


@pytest.mark.parametrize(("tint", "colour"), [((200, 70, 90), True), ((110, 113, 110), False)])
def test_colour_is_kept_where_the_training_pictures_have_it(tmp_path, tint, colour):
    pixels = np.where(BALL[12, ..., None], tint, (90, 126, 90) if colour else 60).astype(np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "disc.png")
    for kind in "radiograph", "image":
        assert fit([path], {"colour": "auto"}, kind) == {"colour": colour}
    steps = t.LoadScand("image", colour=True), t.ToStackd(None, [24, 24], replace(TASK, unit="px"))
    assert prepare(path, *steps)[:, 12, 12].tolist() == list(tint)


def stack(thick):
    return Scan.from_array(VOXELS, np.where(np.arange(3) == thick, 4, 0.6))


@pytest.mark.parametrize(
    ("thick", "name", "expected"),
    [
        (0, "x", VOXELS.transpose(1, 2, 0)[:, ::-1]),
        (1, "y", VOXELS.transpose(0, 2, 1)[:, ::-1]),
        (2, "z", VOXELS),
    ],
)
def test_the_acquired_slices_go_last_with_the_head_up(thick, name, expected):
    assert fit([stack(thick), stack(None)], {"slice_axis": "auto"}) == {"slice_axis": name}
    for setting in name, "acquired":
        image = prepare(stack(thick), t.LoadScand("volume", slice_axis=setting))
        assert np.array_equal(image[0], expected)
        assert np.allclose(image.pixdim, [0.6, 0.6, 4])
        assert (
            image[0, 1, 2, 3] == VOXELS[tuple((source_indices(image) @ [1, 2, 3, 1])[:3].round().astype(int))]
        )


def test_a_plane_that_training_lacked_is_unfit():
    assert fit([stack(0), stack(2)], {"slice_axis": "auto"}) == {"slice_axis": "acquired"}
    sagittal = t.LoadScand("volume", slice_axis="x")
    assert prepare(stack(None), sagittal).shape == (1, 6, 8, 4)
    with pytest.raises(t.UnfitInput, match="slices are axial, but the model takes sagittal"):
        prepare(stack(2), sagittal)


def test_numpy_files_need_their_axes_and_masks_and_channels_follow(tmp_path):
    mask = np.zeros(VOXELS.shape, np.uint8)
    mask[1:, 2:, :3] = 1
    np.save(scan := tmp_path / "scan.npy", VOXELS.T)
    np.save(tmp_path / "mask.npy", mask.T)
    with pytest.raises(t.UnfitInput, match="Give --axes"):
        prepare(scan, t.LoadScand("volume", axes=None))
    case = Case(scan, channels=(scan,), mask=tmp_path / "mask.npy")
    image = prepare(case, t.LoadScand("volume", (1, 2, 4), axes="SPL", slice_axis="x"), t.CropToMaskd())
    assert np.array_equal(image, [VOXELS[1:, 2:, :3].transpose(1, 2, 0)[:, ::-1]] * 2)
    assert np.allclose(image.pixdim, [2, 1, 4])


def test_a_model_of_numpy_files_takes_only_more_like_them(tmp_path):
    np.save(array := tmp_path / "scan.npy", VOXELS)
    oriented = write_nifti(tmp_path / "scan.nii", VOXELS)
    assert fit([oriented], {"axes": None}) == {"axes": None}
    load = t.LoadScand("volume", **fit([array], {"axes": None}))
    assert np.array_equal(prepare(array, load)[0], VOXELS)
    with pytest.raises(t.UnfitInput, match="axis order was not stated"):
        prepare(oriented, load)


def test_a_spacing_replaces_an_identity_header_and_must_agree_with_any_other(tmp_path):
    identity = write_nifti(tmp_path / "identity.nii", VOXELS, affine=np.eye(4))
    real = write_nifti(tmp_path / "real.nii", VOXELS, (1.406, 1.406, 10))
    for path in identity, real:
        for case, spacing in (Case(path, spacing=(1.4, 1.4, 10)), None), (Case(path), (1.4, 1.4, 10)):
            assert np.allclose(
                prepare(case, t.LoadScand("volume", spacing)).pixdim, [1.4, 1.4, 10], atol=0.01
            )
    for case, spacing in (Case(real, spacing=(1, 1, 5)), None), (Case(real), 2):
        with pytest.raises(InputError, match=r"states a spacing of 1\.406 x 1\.406 x 10 mm"):
            prepare(case, t.LoadScand("volume", spacing))
    assert prepare(real, t.LoadScand("volume", 2, check_spacing=False)).pixdim[2] == 10


def test_a_black_border_does_not_change_the_crop_to_motion(real_data):
    cine = Scan.read(real_data / "dicom" / "echo_cine_ybr.dcm").voxels[0]
    videos = (
        Scan.from_array(np.pad(cine, [(0, 0), (pad, pad), (pad, pad)]), frame_rate=30) for pad in (0, 140)
    )
    plain, padded = (prepare(video, t.LoadScand("video"), t.CropToMotiond()) for video in videos)
    assert np.array_equal(plain, padded)
