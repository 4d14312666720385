import gzip
import itertools

import nibabel
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Orientation
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from afpe_monai.data.readers.tensors import read_mask, read_volume
from afpe_monai.data.scan import Scan
from afpe_monai.data.scan_types import scan_type
from afpe_monai.errors import InputError
from tests.data.readers.builders import numbered_volume, write_nifti
from tests.data.readers.checks import assert_leads_back, assert_refused

VOLUME = numbered_volume()
AFFINE = np.array([[-0.5, 0, 0, 10], [0, -0.8, 0, 20], [0, 0, 2.5, 30], [0, 0, 0, 1]])


def test_every_stored_orientation_reads_as_lps(tmp_path, caplog):
    for order, signs in itertools.product(
        itertools.permutations(range(3)), itertools.product([1, -1], repeat=3)
    ):
        stored = nibabel.Nifti1Image(VOLUME, AFFINE).as_reoriented(np.column_stack([order, signs]))
        stored.to_filename(tmp_path / "a.nii")
        image = read_volume(tmp_path / "a.nii")
        assert_array_equal(image[0], VOLUME)
        assert_allclose(image.affine, AFFINE, atol=1e-5)
        assert_allclose(image.meta["original_affine"], stored.affine, atol=1e-5)
        assert_leads_back(image, np.asarray(stored.dataobj))
    assert image.meta["modality"] == ""
    assert (image.dtype, image.affine.dtype) == (torch.float32, torch.float64)
    assert image.meta["has_spacing"]
    assert not caplog.text


def test_oblique_volume_agrees_with_monai(tmp_path):
    turn = np.eye(4)
    turn[:3, :3] = Rotation.from_euler("xz", [20, 110], degrees=True).as_matrix()
    image = read_volume(write_nifti(tmp_path / "a.nii", VOLUME, affine=turn @ AFFINE))
    expected = Orientation("LPS", labels=None)(MetaTensor(VOLUME[None], affine=turn @ AFFINE))
    assert_array_equal(image, expected)
    assert_allclose(image.affine, expected.affine, atol=1e-5)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("endianness", "<>")
def test_nifti_variants(tmp_path, name, kind, endianness):
    stored = kind(VOLUME, None, kind.header_class(endianness=endianness))
    stored.set_qform(AFFINE, code=1)
    stored.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"a note" * 50))
    stored.to_filename(tmp_path / name)
    image = read_volume(tmp_path / name)
    assert_array_equal(image[0], VOLUME)
    assert_allclose(image.affine, AFFINE, atol=1e-5)


def test_no_orientation_is_taken_as_lps_with_a_warning(tmp_path, caplog):
    image = read_volume(write_nifti(tmp_path / "a.nii", VOLUME, sform_code=0, qform_code=0))
    assert_array_equal(image[0], VOLUME)
    assert_allclose(image.affine, np.diag([-0.5, -0.8, 2.5, 1]))
    assert "a.nii: it states no orientation" in caplog.text


def test_pixdim_against_sform_is_reported(tmp_path, caplog):
    image = read_volume(write_nifti(tmp_path / "a.nii", VOLUME, pixdim=[1] * 8))
    assert_allclose(image.pixdim, [0.5, 0.8, 2.5])
    assert "pixdim (1 x 1 x 1) conflicts with the sform's spacing (0.5 x 0.8 x 2.5)" in caplog.text


def test_qform_mirroring_the_sform_is_reported(tmp_path, caplog):
    path = write_nifti(tmp_path / "a.nii", VOLUME, qform_code=1, srow_x=[0.5, 0, 0, 0])
    assert_array_equal(read_volume(path)[0], VOLUME[::-1])
    assert "disagree on left and right" in caplog.text


@pytest.mark.parametrize("qform_code", [0, 1])
def test_zero_pixdim_is_no_spacing(tmp_path, qform_code):
    image = read_volume(
        write_nifti(tmp_path / "a.nii", VOLUME, sform_code=0, qform_code=qform_code, pixdim=0)
    )
    assert image.meta["has_spacing"] is False
    assert_allclose(image.pixdim, [1, 1, 1])


@pytest.mark.parametrize(("units", "mm"), [(0, 1), (1, 1000), (2, 1), (3, 0.001), (1 + 8, 1000)])
def test_units_become_millimetres(tmp_path, units, mm):
    affine = np.diag([1 / mm, 1 / mm, 1 / mm, 1]) @ AFFINE
    image = read_volume(write_nifti(tmp_path / "a.nii", VOLUME, affine=affine, xyzt_units=units))
    assert_allclose(image.affine, AFFINE, rtol=1e-6)


def test_slope_is_applied(tmp_path):
    image = read_volume(write_nifti(tmp_path / "a.nii", VOLUME, scl_slope=0.5, scl_inter=-1024))
    assert_array_equal(image[0], VOLUME / 2 - 1024)


@pytest.mark.parametrize("spare", [(1,), (1, 1)])
def test_spare_axes_are_dropped(tmp_path, spare):
    assert_array_equal(
        read_volume(write_nifti(tmp_path / "a.nii", VOLUME.reshape(6, 5, 4, *spare)))[0], VOLUME
    )


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.zeros((6, 5), np.uint8), "3D volume is needed"),
        (VOLUME.astype(np.complex64), "not real numbers"),
        (np.where(VOLUME == 0, np.inf, 1), "infinity in 1 of 120"),
    ],
)
@pytest.mark.parametrize("reader", [read_volume, read_mask])
def test_nifti_that_is_not_one_volume_of_numbers(tmp_path, reader, values, cause):
    assert_refused(reader, write_nifti(tmp_path / "a.nii.gz", values), cause)


def test_changed_voxel_fails_the_gzip_checksum(tmp_path):
    plain = write_nifti(tmp_path / "a.nii", numbered_volume((30, 30, 30)))
    content = bytearray(gzip.compress(plain.read_bytes(), compresslevel=0))
    content[5000] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(content)
    assert_refused(read_volume, tmp_path / "a.nii.gz", "CRC")


@pytest.mark.parametrize(
    "values", [VOLUME, VOLUME[None], VOLUME[..., None], np.asfortranarray(VOLUME), VOLUME.astype(">f8")]
)
def test_arrays_are_as_stored_without_spacing(tmp_path, caplog, values):
    np.save(tmp_path / "a.npy", values)
    np.savez_compressed(tmp_path / "a.npz", label=[3], scan=values, note=np.array([{}]))
    for image in (
        read_volume(tmp_path / "a.npy"),
        read_volume(tmp_path / "a.npz"),
        scan_type("volume").load(values, "a"),
    ):
        assert_array_equal(image, VOLUME[None])
        assert_array_equal(image.affine, np.diag([-1, -1, 1, 1]))
        assert [image.meta[key] for key in ("from_array", "has_spacing", "identity_header")] == [
            True,
            False,
            False,
        ]
    assert not caplog.text


def test_archives_without_exactly_one_volume(tmp_path):
    splits = {f"{split}_images": np.zeros((5, 4, 4, 4), np.uint8) for split in ("train", "val", "test")}
    np.savez(tmp_path / "medmnist.npz", **splits, train_labels=np.zeros((5, 1)))
    assert_refused(read_volume, tmp_path / "medmnist.npz", r"many volumes \(15, under train_images")
    np.savez(tmp_path / "batch.npz", splits["val_images"])
    assert_refused(read_volume, tmp_path / "batch.npz", "many volumes")
    np.savez(tmp_path / "none.npz", a=[1], b=[2])
    assert_refused(read_volume, tmp_path / "none.npz", "no 3D array")


def test_pickled_array_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", VOLUME.astype(object))
    assert_refused(read_volume, tmp_path / "a.npy", "type object")


def test_array_with_spacing_is_copied():
    values = VOLUME.astype(np.float32)
    image = scan_type("volume").load(Scan.from_array(values, (0.5, 0.8, 2.5)), "row 3")
    image += 1
    assert_array_equal(values, VOLUME)
    assert_array_equal(image.affine, np.diag([-0.5, -0.8, 2.5, 1]))
    assert (image.meta["has_spacing"], image.meta["filename_or_obj"]) == (True, "row 3")


@pytest.mark.parametrize("spacing", [(1, 1), (1, 0, 1), (1, -1, 1), (1, np.nan, 1)])
def test_bad_spacing_is_refused(spacing):
    with pytest.raises(InputError, match=r"spatial axes|above 0"):
        Scan.from_array(VOLUME, spacing, axes="LPS")


def test_a_bare_array_is_no_radiograph():
    assert_refused(lambda name: scan_type("radiograph").load(VOLUME[0], name), "row 3", "Scan.from_array")


@pytest.mark.parametrize(
    ("label", "dtype"),
    [
        (True, torch.uint8),
        (255.0, torch.uint8),
        (256, torch.int16),
        (-1, torch.int16),
        (2**24 + 1, torch.int32),
    ],
)
def test_mask_takes_the_smallest_type(label, dtype):
    values = (VOLUME > 0) * label
    mask = scan_type("mask").load(values, "a")
    assert mask.dtype == dtype
    assert_array_equal(mask[0], values)


def test_mask_stored_through_a_slope(tmp_path):
    labels = VOLUME % 3
    path = write_nifti(tmp_path / "a.nii", labels * 16383, scl_slope=2 / 32767, scl_inter=0)
    assert_array_equal(read_mask(path)[0], labels)


def test_fractional_mask_is_refused(tmp_path):
    assert_refused(read_mask, write_nifti(tmp_path / "a.nii", VOLUME % 2 / 4), "whole numbers.*0.25")


def test_sform_of_unit_steps_yields_to_pixdim_with_one_warning(tmp_path, caplog):
    header = {"affine": np.diag([1.0, -1, 1, 1]), "pixdim": [1, 1.5625, 1.5625, 10, 1, 1, 1, 1]}
    for patient in "abc":
        image = read_volume(write_nifti(tmp_path / patient / "image.nii", VOLUME, **header))
        labels = read_mask(write_nifti(tmp_path / patient / "labels.nii", VOLUME % 3, **header))
        assert_array_equal(image[0], VOLUME[::-1])
        assert_allclose(image.pixdim, [1.5625, 1.5625, 10])
        assert_array_equal(labels.affine, image.affine)
    assert len(caplog.messages) == 1
    assert "pixdim (1.5625 x 1.5625 x 10) is used" in caplog.text


@pytest.mark.parametrize(("offset", "fill"), [(200, 0), (-950, -1000)])
def test_nan_becomes_background_with_a_warning(tmp_path, caplog, offset, fill):
    path = write_nifti(tmp_path / "a.nii", np.where(VOLUME > 60, np.nan, VOLUME + offset))
    assert_array_equal(read_volume(path)[0], np.where(VOLUME > 60, fill, VOLUME + offset))
    assert f"NaN in 9 of 120 voxels is filled with {fill}." in caplog.text
    assert_refused(read_mask, path, "NaN or infinity in 9 of 120")


def test_nothing_but_nan_is_refused(tmp_path):
    assert_refused(read_volume, write_nifti(tmp_path / "a.nii", VOLUME * np.nan), "nothing but NaN")


@pytest.mark.parametrize(
    ("affine", "expected"),
    [
        (np.eye(4), True),
        (np.diag([-1, -1, 1, 1]), True),
        (np.diag([1, 1, 1.01, 1]), False),
        (nibabel.affines.from_matvec(np.eye(3), [0, 0, 5]), False),
        (np.eye(4)[[1, 0, 2, 3]], False),
    ],
)
def test_a_header_that_is_the_identity_is_marked(tmp_path, affine, expected):
    meta = read_volume(write_nifti(tmp_path / "a.nii", VOLUME, affine=affine)).meta
    assert (meta["identity_header"], meta["from_array"]) == (expected, False)


@pytest.mark.parametrize("spacing", [(0.5, 0.8, 2.5), (1, 1, 1)])
def test_a_qform_wins_over_an_identity_sform(tmp_path, caplog, spacing):
    qform = nibabel.affines.from_matvec(np.diag(spacing) * [-1, -1, 1], [10, 20, 30])
    rows = dict(zip(("srow_x", "srow_y", "srow_z"), np.eye(4), strict=False))
    image = read_volume(write_nifti(tmp_path / "a.nii", VOLUME, affine=qform, qform_code=1, **rows))
    assert_array_equal(image[0], VOLUME)
    assert_allclose(image.affine, qform, atol=1e-6)
    assert not image.meta["identity_header"]
    assert not caplog.text


@pytest.mark.parametrize("axes", [(3,), (1, 3)])
def test_volumes_of_a_4d_file_are_channels(tmp_path, axes):
    volumes = np.stack([VOLUME, VOLUME * 2, -VOLUME])
    stored = np.moveaxis(volumes[:, ::-1], 0, -1).reshape(6, 5, 4, *axes)
    path = write_nifti(tmp_path / "a.nii.gz", stored, affine=np.diag([0.5, -0.8, 2.5, 1]))
    image = read_volume(path)
    assert_array_equal(image, volumes)
    assert_leads_back(image, VOLUME[::-1])
    assert_refused(read_mask, path, "3 volumes")


def test_too_many_channels(tmp_path):
    path = write_nifti(tmp_path / "a.nii", np.zeros((2, 2, 2, 257), np.uint8))
    assert_refused(read_volume, path, "257 volumes are over the limit of 256")


def test_arrays_keep_a_source_geometry_of_their_own():
    mask = scan_type("mask").load(Scan.from_array(VOLUME, (0.5, 0.8, 2.5)))
    assert_leads_back(mask, VOLUME)
    assert mask.meta["label_names"] == {}
    mask.affine[0, 0] = 9
    assert_array_equal(mask.meta["original_affine"], np.diag([-0.5, -0.8, 2.5, 1]))
