"""A cardiac MR cine in the forms that scanners export."""

import nibabel
import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from afpe_monai.data.geometry import Source
from afpe_monai.data.readers import find_inputs, read_volume
from afpe_monai.data.readers.dicom.series import files_behind, list_series
from afpe_monai.data.writing import write_dicom_as_nifti, write_label_map
from afpe_monai.tasks import Segmentation
from tests.data.readers.builders import CINE_FORMS, numbered_volume, write_mr_cine, write_series
from tests.data.readers.checks import assert_refused

CINE = numbered_volume((3, 4, 5, 6))


def assert_is_cine(path):
    image = read_volume(path)
    assert_array_equal(image, CINE)
    assert_allclose(image.affine, np.diag([-1.5, -1.5, 10, 1]))
    assert image.meta["trigger_times"] == pytest.approx([0, 0.1, 0.2])
    assert not image.meta["differs_in"]


@pytest.mark.parametrize("in_folders", [False, True])
@pytest.mark.parametrize("form", CINE_FORMS)
def test_a_cine_is_one_input_however_it_is_split(tmp_path, caplog, form, in_folders):
    study = write_mr_cine(tmp_path / "a", CINE, form, in_folders)
    write_mr_cine(tmp_path / "b", -CINE, form, in_folders)
    first, second = find_inputs(tmp_path, "volume")
    assert len(find_inputs(sorted(study.iterdir()), "volume")) == len(list_series(study)) == 1
    for path in (first, study, max(study.rglob("*.dcm"))):
        assert_is_cine(path)
        assert set(files_behind(path)) == set(study.rglob("*.dcm"))
    assert_array_equal(read_volume(second), -CINE)
    assert not caplog.text


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
def test_a_scanners_cine_with_a_folder_for_each_slice(real_data, tmp_path):
    """Each of its images has a frame of reference of its own."""
    for number in range(1, 61):
        image, index = pydicom.dcmread(real_data / f"sunnybrook/cine/{number}.dcm"), (number - 1) // 20
        image.SeriesInstanceUID, image.SeriesDescription = f"1.{index}", f"sax_b{index}"
        (tmp_path / str(index)).mkdir(exist_ok=True)
        image.save_as(tmp_path / f"{index}/{number}.dcm")
    [file] = find_inputs(tmp_path, "volume")
    assert sorted(read_volume(file).shape) == [3, 20, 256, 256]


def test_the_folders_of_two_studies_are_not_joined(tmp_path):
    for part, name in ((slice(0, 3), "1.1"), (slice(3, 6), "1.2")):
        origin = (0, 0, 10 * part.start)
        write_mr_cine(tmp_path / name, CINE[..., part], origin=origin, StudyInstanceUID=name)
    assert [read_volume(min(path.iterdir())).shape[-1] for path in find_inputs(tmp_path, "volume")] == [3, 3]


@pytest.mark.parametrize(
    ("modality", "times"), [("CT", (0, 300)), ("MR", (600, 700)), ("MR", (0, 60_000)), ("MR", (0, 0))]
)
def test_stacks_that_are_no_phases_of_a_beat_stay_apart(tmp_path, modality, times):
    for number, (time, names) in enumerate(zip(times, ("abcdef", "uvwxyz"), strict=True)):
        tags = {"modality": modality, "TriggerTime": time, "SeriesInstanceUID": f"1.{number}"}
        write_series(tmp_path, CINE[0], names=names, **tags)
    assert len(find_inputs(tmp_path, "volume")) == 2


@pytest.mark.parametrize("time", [100, 130, 300, None])
def test_an_extra_image_at_a_position_is_skipped(tmp_path, caplog, time):
    write_mr_cine(tmp_path, CINE, SeriesInstanceUID="1.2")
    tags = {"modality": "MR", "SeriesInstanceUID": "1.2", "TriggerTime": time, "InstanceNumber": 99}
    write_series(tmp_path, CINE[1, ..., 2:3], (1.5, 1.5, 10), origin=(0, 0, 20), names=["extra"], **tags)
    assert_is_cine(tmp_path)
    assert "1 extra image(s)" in caplog.text


def test_of_a_slice_that_was_taken_again_the_later_counts(tmp_path):
    spoilt = CINE * (np.arange(6) != 2).astype(np.int16)
    write_mr_cine(tmp_path, spoilt, "series by slice")
    write_mr_cine(tmp_path, CINE[..., 2:3], "series by slice", origin=(0, 0, 20), first_number=20)
    assert_is_cine(tmp_path)
    write_mr_cine(tmp_path, CINE, "series by slice", first_number=30)
    assert_refused(read_volume, tmp_path, "two cines of the same slices")


def test_a_missing_image_is_refused(tmp_path):
    min(write_mr_cine(tmp_path, CINE).iterdir()).unlink()
    assert_refused(read_volume, tmp_path, "incomplete")


@pytest.mark.parametrize("aside", [0, 2, 5])
def test_a_slice_aside_in_its_plane_keeps_its_place_in_the_stack(tmp_path, aside):
    assert_is_cine(write_mr_cine(tmp_path / "near", CINE, shifts={aside: (3, 0, 0)}))
    assert_refused(read_volume, write_mr_cine(tmp_path / "far", CINE, shifts={aside: (30, 0, 0)}), "uneven")


def test_one_slices_cine_is_as_deep_as_it_is_thick(tmp_path):
    image = read_volume(write_mr_cine(tmp_path, CINE[..., :1], SliceThickness=8))
    assert_array_equal(image, CINE[..., :1])
    assert_allclose(image.affine, np.diag([-1.5, -1.5, 8, 1]))


def test_the_label_map_and_the_scan_as_nifti_share_a_grid_and_the_time_step(tmp_path):
    image = read_volume(write_mr_cine(tmp_path / "cine", CINE))
    source, task = Source.of(image, [0, 1, 2], in_mm=True), Segmentation(("lv",), (1,))
    labels = nibabel.load(write_label_map((CINE > 0).astype(np.uint8), source, task, tmp_path))
    write_dicom_as_nifti(source, tmp_path / "cine")
    scan = nibabel.load(tmp_path / "cine.scan.nii.gz")
    assert_array_equal(scan.dataobj, np.moveaxis(CINE, 0, -1))
    assert_array_equal(labels.dataobj, scan.get_fdata() > 0)
    for volume in (scan, labels):
        assert_allclose(volume.affine, image.affine)
        assert volume.header.get_zooms() == pytest.approx((1.5, 1.5, 10, 0.1))
        assert volume.header.get_xyzt_units() == ("mm", "sec")
    assert find_inputs(tmp_path, "volume") == [tmp_path / "cine"]
