import nibabel
import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from afpe_monai.data.readers import find_inputs, read_mask, read_radiograph, read_video, read_volume


def test_scan_of_the_dicom_folder(real_data):
    def names(kind):
        return [path.name for path in find_inputs([real_data / "dicom"], kind)]

    assert names("radiograph") == ["chest_monochrome1_jpeg2000.dcm", "chest_monochrome2_jpeg.dcm"]
    assert names("volume") == ["ct_abdomen"]
    assert names("video") == ["echo_cine_ybr.dcm"]


def test_nih_originals_keep_their_values(real_data):
    paths = find_inputs([real_data / "nih" / "originals"], "radiograph")
    assert len(paths) == 12
    for path in paths:
        with Image.open(path) as picture:
            assert_array_equal(read_radiograph(path)[0], np.asarray(picture.getchannel(0)))


def test_chest_dicom(real_data):
    path = real_data / "dicom" / "chest_monochrome1_jpeg2000.dcm"
    image = read_radiograph(path)
    assert_allclose(image[0], 255 - pydicom.dcmread(path).pixel_array * (255 / 29999), atol=1e-3)
    assert image.meta["has_spacing"] is False

    path = real_data / "dicom" / "chest_monochrome2_jpeg.dcm"
    image = read_radiograph(path)
    assert_array_equal(image[0], pydicom.dcmread(path).pixel_array)
    assert_allclose(image.affine, np.diag([0.168, 0.168, 1, 1]))


def test_ct_series(real_data):
    image = read_volume(real_data / "dicom" / "ct_abdomen")
    assert image.shape == (1, 512, 512, 20)
    assert_allclose(image.pixdim, [0.9765625, 0.9765625, 2])
    for file in sorted((real_data / "dicom" / "ct_abdomen").iterdir())[::6]:
        dataset = pydicom.dcmread(file)
        corner = np.linalg.solve(image.affine, np.array([*dataset.ImagePositionPatient, 1]) * [-1, -1, 1, 1])
        assert_allclose(corner[:2], 0, atol=1e-6)
        assert_array_equal(image[0, :, :, round(corner[2])], dataset.pixel_array.T - 1024.0)


def test_echo_cine(real_data):
    video = read_video(real_data / "dicom" / "echo_cine_ybr.dcm")
    assert video.shape == (1, 30, 240, 320)
    assert video[0, :, 60:180, :30].max() <= 2  # The margin is black, and not green.
    assert video.meta["timestamps"][-1] == pytest.approx(29 * 0.033333)
    # The header's 0.51 mm is for 640 x 480; the depth scale in the picture shows twice that.
    assert video.meta["has_spacing"] is False


def test_nifti_files_agree_with_nibabel(real_data):
    paths = find_inputs([real_data / "nifti"], "volume")
    assert len(paths) == 18
    for path in paths:
        image = (read_volume if path.name == "ct_abdomen.nii.gz" else read_mask)(path)
        expected = nibabel.as_closest_canonical(nibabel.load(path)).slicer[::-1, ::-1]
        assert np.array_equal(image.numpy()[0], expected.get_fdata())
        assert_allclose(image.affine, expected.affine, atol=1e-4)


def test_left_organs_lie_at_high_x(real_data):
    labels = read_mask(real_data / "nifti" / "ct_abdomen_organs.nii.gz").numpy()[0]
    spleen, right_kidney, left_kidney, liver = (np.nonzero(labels == k)[0].mean() for k in (1, 2, 3, 5))
    assert max(liver, right_kidney) < labels.shape[0] / 2 < min(spleen, left_kidney)


def test_slicer_sample(real_data):
    scan = read_volume(real_data / "forms" / "slicer" / "CTChest4.nrrd")
    mask = read_mask(real_data / "forms" / "slicer" / "Segmentation.seg.nrrd")
    assert scan.shape == mask.shape == (1, 128, 128, 34)
    assert_allclose(scan.pixdim, [3.047, 3.047, 10], atol=1e-3)
    assert np.bincount(mask.numpy().ravel())[1:4].tolist() == [8487, 1216, 2712]
    assert mask.meta["label_names"][1] == "ribs"


def test_seg_sample(real_data):
    mask = read_mask(real_data / "forms" / "seg" / "seg.dcm")
    assert mask.numpy().sum(axis=(0, 1, 2)).tolist() == [127, 256, 255]
    assert_allclose(mask.affine, read_volume(real_data / "forms" / "seg" / "ct").affine, atol=1e-4)


def test_acdc_spacing(real_data):
    labels = read_mask(real_data / "acdc" / "labels" / "001_ED.nii.gz")
    assert_allclose(labels.pixdim, [1.5625, 1.5625, 10])
    assert_array_equal(labels.affine, read_volume(real_data / "acdc" / "images" / "001_ED.nii.gz").affine)
