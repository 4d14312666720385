import csv
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from monai.transforms import Compose
from nibabel.affines import apply_affine, from_matvec
from PIL import ExifTags, Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

from afpe_monai import InputError
from afpe_monai.data import CachedCases, find_cases
from afpe_monai.data import transforms as t
from afpe_monai.data.cases import Case
from afpe_monai.data.dataset import Preprocessor
from afpe_monai.tasks import Segmentation
from afpe_monai.zoo import feret
from afpe_monai.zoo.feret import measure_feret
from tests.data.counting import count_reads
from tests.data.readers.builders import write_nifti, write_seg, write_series, write_slicer_segments

GRID = np.diag([-1.0, -1, 2, 1])
VALUES = (np.arange(12**3) - 800).astype(np.int16).reshape(12, 12, 12)
BOXES = {1: np.s_[2:6, 4:8, 2:4], 5: np.s_[6:10, 4:10, 4:8]}
LABELS = np.zeros(VALUES.shape, np.uint8)
for label, box in BOXES.items():
    LABELS[box] = label
EXPECTED = [VALUES[box].tolist() for box in BOXES.values()]


def regrid(step=1, start=(0, 0, 0)):
    return GRID @ from_matvec(np.eye(3) * step, start)


@pytest.fixture
def scan(tmp_path):
    return write_nifti(tmp_path / "ct.nii", VALUES, affine=GRID)


def crops(scan, mask):
    preprocess = Preprocessor(Compose([t.LoadScand("volume"), t.CropToMaskd()]))
    return [preprocess(case)["image"][0].tolist() for case in find_cases(scan, "volume", mask)]


def measured(path):
    measure_feret([path], output := path.with_name("diameters.csv"))
    return list(csv.DictReader(output.read_text().splitlines()))


@pytest.mark.parametrize(
    ("labels", "affine"),
    [
        pytest.param(LABELS, GRID, id="whole"),
        pytest.param(LABELS.astype(np.int32) * 10**8, GRID, id="huge values"),
        pytest.param(LABELS[2:11, 3:, 1:8], regrid(start=(2, 3, 1)), id="cropped"),
        pytest.param(np.pad(LABELS, 9), regrid(start=[-9] * 3), id="padded"),
        pytest.param(LABELS[::2, ::2, ::2], regrid(2, [0.5] * 3), id="coarser"),
        pytest.param(np.kron(LABELS, np.ones((2, 2, 2), np.uint8)), regrid(0.5, [-0.25] * 3), id="finer"),
        pytest.param(LABELS[:1:-1], regrid([-1, 1, 1], (11, 0, 0)), id="flipped"),
    ],
)
def test_a_mask_is_placed_by_its_affine(scan, labels, affine, tmp_path, caplog):
    assert crops(scan, write_nifti(tmp_path / "mask.nii", labels, affine=affine)) == EXPECTED
    assert not caplog.messages


def test_an_oblique_mask_is_placed_by_its_affine(scan, tmp_path):
    turn = Rotation.from_euler("xz", [20, 30], degrees=True).as_matrix() * 0.3
    change = from_matvec(turn, 5.5 - turn @ [30, 30, 30])
    places = np.moveaxis(apply_affine(change, np.moveaxis(np.indices((60, 60, 60)), 0, -1)), -1, 0)
    labels = ndimage.map_coordinates(LABELS, places, order=0)
    assert crops(scan, write_nifti(tmp_path / "mask.nii", labels, affine=GRID @ change)) == EXPECTED


@pytest.mark.parametrize("along_the_table", [True, False])
def test_a_mask_that_lost_the_gantrys_tilt_is_taken_voxel_for_voxel(tmp_path, along_the_table, caplog):
    cos, sin = np.cos(0.3), np.sin(0.3)
    scan = write_series(tmp_path / "ct", VALUES, (1, 1, 2), [[1, 0, 0], [0, cos, -sin], [0, 0, 1]])
    axes = np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]]).T * [1, 1, 2 if along_the_table else 2 * cos]
    mask = write_nifti(tmp_path / "mask.nii", LABELS, affine=from_matvec(np.diag([-1, -1, 1]) @ axes))
    assert crops(scan, mask) == EXPECTED
    assert not caplog.messages


@pytest.mark.parametrize(
    ("labels", "affine", "message"),
    [
        (LABELS[1:], regrid(start=(40, 0, 0)), "is not on the grid of"),
        (LABELS, regrid(start=(1, 0, 0)), "places it elsewhere"),
        (LABELS, np.diag([-1, -1, 1, 1]), "places it elsewhere"),
        (np.pad(LABELS, [(14, 0), (0, 0), (0, 0)]), GRID, "lies outside the scan"),
        (np.pad(np.ones((1, 1, 1), np.uint8), 2), regrid(0.25, [2] * 3), "thinner than the scan's voxels"),
    ],
)
def test_a_mask_that_does_not_lie_on_its_scan_is_refused_by_name(scan, labels, affine, message, tmp_path):
    with pytest.raises(InputError, match=rf"other\.nii .*{message}"):
        crops(scan, write_nifti(tmp_path / "other.nii", labels, affine=affine))


def test_the_part_of_a_mask_within_the_scan_is_used(scan, tmp_path):
    beyond = write_nifti(tmp_path / "beyond.nii", LABELS[:10], affine=regrid(start=(3, 0, 0)))
    assert crops(scan, beyond)[1] == VALUES[9:, 4:10, 4:8].tolist()


def test_what_is_no_single_organ_is_unfit(scan, tmp_path):
    sample = t.LoadScand("volume")({"image": scan})
    with pytest.raises(t.UnfitInput, match="12 mm wide"):
        t.CropToMaskd(widest_mm=10)(sample)
    mask = write_nifti(tmp_path / "mask.nii", np.pad(np.ones((2, 2, 2), np.uint8), 5), affine=GRID)
    with pytest.raises(t.UnfitInput, match="only 8 voxel"):
        t.CropToMaskd()({**sample, "mask": mask})
    with pytest.raises(InputError, match="has no label 2"):
        t.CropToMaskd()({**sample, "mask": mask, "mask_label": 2})


def test_a_mask_without_geometry_needs_the_scans_size(scan, tmp_path):
    np.save(bare := tmp_path / "bare.npy", LABELS)
    assert crops(scan, bare) == EXPECTED
    with pytest.raises(InputError, match="different axis orders"):
        crops(write_nifti(tmp_path / "ras.nii", VALUES, affine=np.eye(4)), bare)
    np.save(bare, LABELS[1:])
    with pytest.raises(InputError, match=r"bare\.npy states no geometry"):
        crops(scan, bare)


@pytest.mark.parametrize("suffix", [".seg.nrrd", ".dcm"])
def test_overlapping_segments_stay_whole_and_named(suffix, tmp_path):
    layers = np.zeros((12, 12, 12, 2), np.uint8)
    layers[2:9, 2:9, 2:9, 0], layers[1:4, 1:5, 1:8, 1] = 1, 1
    scan, mask = write_nifti(tmp_path / "ct.nii", VALUES), tmp_path / f"mask{suffix}"
    if suffix == ".dcm":
        write_seg(mask, layers, ["liver", "cyst"])
    else:
        write_slicer_segments(mask, layers, [("liver", 0, 1), ("cyst", 1, 1)])
    cases = find_cases(scan, "volume", mask)
    assert [(case.id, case.label_name) for case in cases] == [(f"{scan}#1", "liver"), (f"{scan}#2", "cyst")]
    assert crops(scan, mask) == [VALUES[2:9, 2:9, 2:9].tolist(), VALUES[1:4, 1:5, 1:8].tolist()]
    sides = np.array([[6, 6, 6], [2, 3, 6]]) * (0.5, 0.8, 2.5)
    rows = measured(mask)
    assert [row["label_name"] for row in rows] == ["liver", "cyst"]
    assert [float(row["min_mm"]) for row in rows] == pytest.approx(sides.min(axis=1))
    assert [float(row["max_mm"]) for row in rows] == pytest.approx(np.linalg.norm(sides, axis=1))


@pytest.fixture
def per_organ(tmp_path):
    (folder := tmp_path / "organs").mkdir()
    for name, label in {"brain": 9, "liver": 1, "spleen": 5}.items():
        write_nifti(folder / f"{name}.nii.gz", np.equal(LABELS, label).astype(np.uint8), affine=GRID)
    return folder


def test_a_folder_gives_a_case_for_each_file_that_is_not_empty(scan, per_organ, caplog):
    assert [(case.id, case.label_name) for case in find_cases(scan, "volume", per_organ)] == [
        (f"{scan}#liver.nii.gz", "liver"),
        (f"{scan}#spleen.nii.gz", "spleen"),
    ]
    assert f"Skipping 1 empty mask(s): {per_organ / 'brain.nii.gz'}" in caplog.text
    assert crops(scan, per_organ) == EXPECTED


def test_a_damaged_file_in_the_folder_does_not_stop_the_others(scan, per_organ):
    (per_organ / "aorta.nii.gz").write_bytes(b"none")
    cases = CachedCases(find_cases(scan, "volume", per_organ), [t.LoadScand("volume"), t.CropToMaskd()], [])
    assert ["aorta.nii.gz" in problem for problem in cases.find_problems()] == [True]
    assert len(cases) == 3


def test_empty_masks_are_an_error_only_when_named(per_organ):
    files = [str(per_organ / f"{name}.nii.gz") for name in ("liver", "spleen")]
    assert [(row["id"], row["label"]) for row in measured(per_organ)] == [(file, "1") for file in files]
    assert [(case.id, case.label) for case in find_cases(per_organ, "mask")] == [(file, 1) for file in files]
    with pytest.raises(InputError, match=r"brain\.nii\.gz is empty"):
        measured(per_organ / "brain.nii.gz")


def test_a_mask_that_exhausts_the_memory_costs_no_other_its_diameters(per_organ, tmp_path, monkeypatch):
    monkeypatch.setattr(feret, "feret_diameters", Mock(side_effect=[MemoryError, (1.0, 2.0)]))
    with pytest.raises(InputError, match=r"liver\.nii\.gz: there is not enough memory"):
        feret.measure_feret([per_organ], tmp_path / "out.csv")
    assert "spleen.nii.gz" in (tmp_path / "out.csv").read_text()


@pytest.mark.parametrize("command", ["organ", "training", "feret_mlp", "feret"])
def test_the_labels_of_a_scan_share_one_reading_and_one_search(command, scan, tmp_path, monkeypatch):
    mask = write_nifti(tmp_path / "mask.nii", LABELS, affine=GRID)
    organ = [t.LoadScand("volume"), t.WindowVolumed((-900, 900)), t.CropToMaskd(), t.Resized(4)]
    listed = [replace(case, label_map=None) for case in find_cases(scan, "volume", mask)]
    scans, masks = count_reads(monkeypatch, "volume"), count_reads(monkeypatch, "mask")
    monkeypatch.setattr(ndimage, "find_objects", search := Mock(wraps=ndimage.find_objects))
    monkeypatch.setattr(torch.Tensor, "clamp_", lambda *arguments: scale(*arguments))
    scale = Mock(wraps=torch.clamp_)
    if command == "organ":
        results = list(map(Preprocessor(Compose(organ)), find_cases(scan, "volume", mask)))
    elif command == "training":
        results = CachedCases(listed, organ, [])
        assert results.find_problems() == []
    elif command == "feret_mlp":
        steps = Compose([t.LoadScand("mask"), t.SelectShaped()])
        results = list(map(Preprocessor(steps), find_cases(mask, "mask")))
    else:
        monkeypatch.setattr(feret, "read_stored", read := Mock(wraps=feret.read_stored))
        results = measured(mask)
        masks += [call.args[0] for call in read.call_args_list]
    assert (len(results), masks, search.call_count) == (2, [mask], 1)
    assert len(scans) == scale.call_count == (command in ("organ", "training"))


def test_blankness_is_judged_on_the_crop(scan, tmp_path):
    mask = write_nifti(tmp_path / "mask.nii", LABELS, affine=GRID)
    steps = [t.LoadScand("volume"), t.WindowVolumed((-600, 0)), t.CropToMaskd()]
    (problem,) = CachedCases(find_cases(scan, "volume", mask), steps, []).find_problems()
    assert problem.startswith(f"{scan}#5: The scan is blank")


def labels_on(scan, path):
    steps = Compose([t.LoadScand("volume"), t.ToStackd(None, [12, 12], Segmentation(("a", "b"), (1, 5)))])
    return Preprocessor(steps)(Case(scan, segmentation=path))["label"][0].numpy()


@pytest.mark.parametrize(
    ("labels", "affine", "fits"),
    [
        pytest.param(LABELS[2:11, 3:, 1:8], regrid(start=(2, 3, 1)), True, id="cropped"),
        pytest.param(np.pad(LABELS, 2), regrid(start=[-2] * 3), True, id="padded"),
        pytest.param(LABELS[::2, ::2], regrid([2, 2, 1], (0.5, 0.5, 0)), True, id="resampled"),
        pytest.param(LABELS[:, :, :10], regrid([1.3, 1.3, 1]), False, id="other pixels"),
        pytest.param(
            np.pad(LABELS[:10], [(0, 0), (0, 3), (0, 0)]), GRID, False, id="neither holds the other"
        ),
        pytest.param(LABELS[:10], regrid(start=(0.4, 0, 0)), False, id="between the voxels"),
    ],
)
def test_a_label_map_must_be_a_crop_or_a_resampling(scan, labels, affine, fits, tmp_path):
    path = write_nifti(tmp_path / "labels.nii", labels, affine=affine)
    if fits:
        assert np.array_equal(labels_on(scan, path), np.searchsorted([0, 1, 5], LABELS))
    else:
        with pytest.raises(InputError, match="neither a crop nor a resampling"):
            labels_on(scan, path)


def test_the_next_patients_label_maps_are_refused(real_data):
    images, labels = (sorted((real_data / "acdc" / part).iterdir())[:22:2] for part in ("images", "labels"))
    for image, other in zip(images, labels[1:], strict=False):
        with pytest.raises(InputError, match=other.name):
            labels_on(image, other)


@pytest.mark.parametrize("columns", [6, 4])
def test_the_label_map_of_a_rotated_photo_must_fit_one_way_only(tmp_path, columns):
    pixels = np.tri(4, columns, -1, np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(pixels * 200).save(tmp_path / "photo.png", exif=exif)
    Image.fromarray(pixels).save(tmp_path / "labels.png")
    steps = [t.LoadScand("image"), t.ToStackd(None, [columns, 4], Segmentation(("a",), (1,), unit="px"))]
    case = Case(tmp_path / "photo.png", segmentation=tmp_path / "labels.png")
    if columns == 4:
        with pytest.raises(InputError, match="both as stored and as shown"):
            Preprocessor(Compose(steps))(case)
    else:
        assert np.array_equal(Preprocessor(Compose(steps))(case)["label"][0], np.rot90(pixels, -1))
