from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.spatial.transform import Rotation

import afpe_monai.data.transforms  # noqa: F401  It must precede `source_grid`, which it imports in turn.
from afpe_monai.data.geometry import Source, stack_order
from afpe_monai.data.readers import find_inputs, read_mask, read_radiograph, read_video, read_volume
from afpe_monai.data.writing import as_stored_labels, output_names, write_label_map
from afpe_monai.tasks import Segmentation
from tests.data.readers.builders import movie, numbered_volume, picture, write_nifti, write_series

TASK = Segmentation(("a", "b"), (3, 7))
VOLUME = numbered_volume((6, 5, 7))


def segment(path, threshold=60, read=read_volume):
    """The arguments for writing what is brighter than `threshold` as the value 7."""
    image = read(path)
    order = stack_order(image)
    stack = np.atleast_3d(image.numpy()[0]).transpose(order)
    return 2 * (stack[None] > threshold).astype(np.uint8), Source.of(image, order, in_mm=True), TASK


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("d/P1/a.nii.gz d/P2/b.nii.gz", "a b"),
        ("d/P1/mr/ED.nii.gz d/P1/mr/ES.nii.gz d/P2/mr/ED.nii.gz", "P1_ED P1_ES P2_ED"),
        ("x/P1/ED.nii y/P1/ED.nii y/P2/ED.nii", "x_P1_ED y_P1_ED y_P2_ED"),
        ("d/a.png d/e/A.png", "a e_A"),
        ("d/a.nii d/a.nrrd d/a_2.nii d/A.mha", "a a_3 a_2 A_4"),
        ("d/a.nii d/a.nii e/b.nii", "a a_2 b"),
    ],
)
def test_names_hold_the_folders_that_tell_scans_apart(paths, expected):
    assert output_names([Path(path) for path in paths.split()]) == expected.split()


def test_labels_are_stored_in_the_order_of_the_scan_with_the_training_values(tmp_path):
    scan = write_nifti(tmp_path / "a.nii", VOLUME, affine=np.diag([1, -2, 3, 1])[[2, 0, 1, 3]])
    assert_array_equal(as_stored_labels(*segment(scan)), 7 * (VOLUME > 60))
    written = nibabel.load(write_label_map(*segment(scan), tmp_path / "out", "name"))
    assert written.get_filename().endswith("name.nii.gz")
    assert_array_equal(written.dataobj, 7 * (VOLUME > 60))
    assert_array_equal(written.affine, nibabel.load(scan).affine)


def test_no_file_is_replaced_and_a_repeat_adds_none(tmp_path):
    first, second = (write_nifti(tmp_path / f"P{n}" / "ED.nii.gz", VOLUME * n) for n in (1, 2))
    calls = [(first, 60), (second, 60), (first, 90), (first, 120)]
    for _ in range(2):
        files = [write_label_map(*segment(*call), tmp_path / "out") for call in calls]
        assert [file.name.removesuffix(".nii.gz") for file in files] == ["ED", "P2_ED", "P1_ED", "P1_ED_2"]
    assert sorted(files) == sorted((tmp_path / "out").iterdir())
    assert_array_equal(read_mask(files[0])[0], 7 * (VOLUME > 60))


def test_overwrite_replaces_only_a_label_map_of_ours(tmp_path):
    scan = write_nifti(tmp_path / "a.nii.gz", VOLUME)
    (tmp_path / "a_2.beats.csv").write_text("mine")
    for threshold in (60, 90):
        file = write_label_map(*segment(scan, threshold), tmp_path, overwrite=True)
        assert file.name == "a_3.nii.gz"
        assert_array_equal(read_mask(file)[0], 7 * (threshold < VOLUME))
    assert_array_equal(read_volume(scan)[0], VOLUME)


def test_outputs_among_the_inputs_are_no_scans(tmp_path):
    volume, image = write_nifti(tmp_path / "a.nii.gz", VOLUME), tmp_path / "b.png"
    Image.fromarray(picture()).save(image)
    labels = write_label_map(*segment(volume), tmp_path / "out")
    write_label_map(*segment(image, read=read_radiograph), tmp_path)
    for name in ("a.volume.png", "a.contours.mp4"):
        (tmp_path / "out" / name).write_text("a figure")
    assert find_inputs(tmp_path, "volume") == [volume]
    assert find_inputs(tmp_path, "image") == [image]
    assert find_inputs(tmp_path / "out", "mask") == [labels]


OBLIQUE = Rotation.from_euler("xz", [20, -10], degrees=True).as_matrix()


@pytest.mark.parametrize(
    "geometry",
    [
        {"axes": [[1, 0, 0], [0, 0.96, 0.28], [0, 0, 1]], "origin": (10, 20, 30)},
        {"axes": OBLIQUE, "ImagePositionPatient": lambda i: (i * 2.5 * OBLIQUE[2]).round(1).tolist()},
    ],
    ids=["tilted", "rounded"],
)
def test_itk_opens_a_sheared_label_map_on_the_grid_that_it_gives_the_series(tmp_path, caplog, geometry):
    series = write_series(tmp_path / "ct", VOLUME, **geometry)
    file = write_label_map(*segment(series), tmp_path)
    labels, scan = SimpleITK.ReadImage(file), SimpleITK.ReadImage(sorted(map(str, series.iterdir())))
    assert_array_equal(SimpleITK.GetArrayFromImage(labels), 7 * (SimpleITK.GetArrayFromImage(scan) > 60))
    for getter in ("GetOrigin", "GetSpacing", "GetDirection"):
        assert_allclose(getattr(labels, getter)(), getattr(scan, getter)(), atol=1e-4)
    assert_allclose(read_mask(file).affine, read_volume(series).affine, atol=1e-4)
    assert not caplog.text


@pytest.mark.parametrize(("pixels", "read"), [(picture(), read_radiograph), (movie(), read_video)])
def test_a_nifti_image_or_video_gets_a_nifti_on_its_grid(tmp_path, pixels, read):
    scan = write_nifti(tmp_path / "a.nii.gz", pixels.T, (0.3, 0.4, 1))
    written = nibabel.load(write_label_map(*segment(scan, read=read), tmp_path))
    assert_array_equal(written.dataobj, 7 * (pixels.T > 60))
    assert_array_equal(written.affine, nibabel.load(scan).affine)
