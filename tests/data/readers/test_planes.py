"""2D images and videos in the formats of volumes and cines."""

import numpy as np
import pytest
import SimpleITK
from numpy.testing import assert_allclose, assert_array_equal

from afpe_monai.data.readers import find_inputs, read_radiograph, read_video
from afpe_monai.data.readers.tensors import is_2d_image, read_image_or_video, read_label_image
from tests.data.readers.builders import item, movie, picture, write_cine, write_nifti
from tests.data.readers.checks import assert_leads_back, assert_refused

GREY, MOVIE = picture(), movie()


def write_as_camus(path, pixels):
    image = SimpleITK.GetImageFromArray(pixels.astype(np.float32))
    image.SetSpacing((0.25, 0.5, 1)[: pixels.ndim])
    SimpleITK.WriteImage(image, path)
    return path


def test_a_2d_nifti_is_an_image_or_its_label_map(tmp_path):
    image = read_image_or_video(write_as_camus(tmp_path / "a.nii.gz", GREY))
    assert_array_equal(image[0], GREY)
    assert_allclose(image.affine, np.diag([0.5, 0.25, 1, 1]))
    assert_leads_back(image, GREY)
    labels = write_as_camus(tmp_path / "gt.nii.gz", GREY // 100)
    assert is_2d_image(labels)
    assert_array_equal(read_label_image(labels), GREY // 100)


def test_a_nifti_of_frames_is_a_video(tmp_path):
    video = read_image_or_video(write_as_camus(tmp_path / "a.nii.gz", MOVIE))
    assert_array_equal(video[0], MOVIE)
    assert_allclose(video.affine, np.diag([0.02, 0.5, 0.25, 1]))
    assert not video.meta["has_timing"]
    timed = write_nifti(
        tmp_path / "b.nii", MOVIE.T[:, :, None], pixdim=[1, 1, 1, 8, 40, 0, 0, 0], xyzt_units=18
    )
    assert_allclose(read_video(timed).meta["timestamps"], 0.04 * np.arange(12))


@pytest.mark.parametrize("header", [{"spacing": (1, 1, 2.5)}, {"spacing": (1, 1, 1), "qoffset_z": -90}])
def test_slices_are_no_frames(tmp_path, header):
    assert_refused(read_video, write_nifti(tmp_path / "a.nii", MOVIE.T, **header), "not a video")


def test_nifti_files_are_found_by_their_axes(tmp_path):
    image, video = write_as_camus(tmp_path / "a.nii.gz", GREY), write_as_camus(tmp_path / "b.nii.gz", MOVIE)
    volume = write_nifti(tmp_path / "c.nii.gz", MOVIE.T)
    assert find_inputs(tmp_path, "radiograph") == [image]
    assert find_inputs(tmp_path, "image") == [image, video]
    assert find_inputs(tmp_path, "volume") == [video, volume]


def test_an_ultrasound_still_is_an_image_with_the_spacing_of_its_region(tmp_path):
    region = item(
        PhysicalUnitsXDirection=3, PhysicalUnitsYDirection=3, PhysicalDeltaX=0.03, PhysicalDeltaY=0.05
    )
    image = read_radiograph(write_cine(tmp_path / "a", GREY, SequenceOfUltrasoundRegions=[region]))
    assert_array_equal(image[0], GREY)
    assert_allclose(image.affine, np.diag([0.5, 0.3, 1, 1]))
