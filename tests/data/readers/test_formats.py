"""NRRD, MetaImage, MGH and .hdr/.img pairs."""

import nibabel
import numpy as np
import pytest
import SimpleITK
from numpy.testing import assert_allclose, assert_array_equal

from afpe_monai.data.readers import find_inputs, read_mask, read_volume
from afpe_monai.data.readers.dicom.series import files_behind
from tests.data.readers.builders import cut, numbered_volume, write_itk, write_with_nibabel
from tests.data.readers.checks import assert_leads_back, assert_refused

VOLUME = numbered_volume()
AFFINE = np.diag([-0.5, -0.8, 2.5, 1])
SAGITTAL = VOLUME.transpose(1, 2, 0)[:, ::-1]
SAGITTAL_AFFINE = np.array([[0, 0, -0.5, 0], [-0.8, 0, 0, 0], [0, -2.5, 0, 7.5], [0, 0, 0, 1]])


def assert_is_volume(path, stored=VOLUME):
    image = read_volume(path)
    assert_array_equal(image, VOLUME[None])
    assert_allclose(image.affine, AFFINE, atol=1e-5)
    assert_leads_back(image, stored)
    assert image.meta["has_spacing"] is True


def write_nrrd(path, *lines):
    header = ["NRRD0004", "type: short", "dimension: 3", "sizes: 6 5 4", "endian: little", "encoding: raw"]
    path.write_bytes("\n".join([*header, *lines, "", ""]).encode() + VOLUME.tobytes("F"))
    return path


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "Ünter [1].mhd"])
def test_itk_formats(tmp_path, caplog, capfd, name, compress):
    axes = [[0, 1, 0], [0, 0, -1], [1, 0, 0]]
    path = write_itk(tmp_path / name, SAGITTAL, (0.8, 2.5, 0.5), axes, (0, 0, 7.5), compress)
    assert find_inputs(tmp_path, "volume") == [path]
    assert sorted(files_behind(path)) == sorted(tmp_path.iterdir())
    assert_is_volume(path, SAGITTAL)
    assert_is_volume(path.rename(tmp_path / "by content"), SAGITTAL)
    assert (caplog.text, *capfd.readouterr()) == ("", "", "")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a.mgz", nibabel.MGHImage),
        ("a.mgh", nibabel.MGHImage),
        ("a.hdr", nibabel.Nifti1Pair),
        ("A.HDR", nibabel.Nifti1Pair),
        ("a.hdr.gz", nibabel.Nifti1Pair),
        ("a.hdr", nibabel.Nifti2Pair),
    ],
)
def test_nibabel_formats(tmp_path, caplog, name, kind):
    path = write_with_nibabel(tmp_path / name, SAGITTAL, kind, SAGITTAL_AFFINE)
    files = sorted(tmp_path.iterdir())
    assert find_inputs(tmp_path, "volume") == find_inputs(files, "volume") == [path]
    for file in files:
        assert_is_volume(file, SAGITTAL)
        assert files_behind(file) == files
    assert not caplog.text


def test_analyze_is_taken_as_las_with_a_warning(tmp_path, caplog):
    stored = nibabel.Spm2AnalyzeImage(VOLUME[:, ::-1] / 4, np.diag([-0.5, 0.8, 2.5, 1]), dtype=np.float32)
    stored.to_filename(tmp_path / "a.hdr")
    image = read_volume(tmp_path / "a.hdr")
    assert_array_equal(image[0], VOLUME / 4)
    assert_allclose(image.pixdim, [0.5, 0.8, 2.5])
    assert "(LAS)" in caplog.text


def test_mgh_without_geometry(tmp_path, caplog):
    content = bytearray(write_with_nibabel(tmp_path / "a.mgh", VOLUME, nibabel.MGHImage).read_bytes())
    content[28:30] = bytes(2)
    (tmp_path / "a.mgh").write_bytes(content)
    image = read_volume(tmp_path / "a.mgh")
    assert_array_equal(image[0], VOLUME.transpose(0, 2, 1)[:, ::-1, ::-1])
    assert image.meta["has_spacing"] is False
    assert "(LIA)" in caplog.text


@pytest.mark.parametrize(
    "lines",
    [
        ["space: right-anterior-superior", "space directions: (-0.5,0,0) (0,-0.8,0) (0,0,2.5)"],
        ["space: LPS", "space directions: (0.05,0,0) (0,0.08,0) (0,0,0.25)", 'space units: "cm" "cm" "cm"'],
    ],
)
def test_nrrd_spaces_and_units(tmp_path, caplog, lines):
    assert_is_volume(write_nrrd(tmp_path / "a.nrrd", *lines))
    assert not caplog.text


def test_nrrd_without_geometry_is_not_given_one_in_silence(tmp_path, caplog):
    assert read_volume(write_nrrd(tmp_path / "a.nrrd")).meta["has_spacing"] is False
    assert_is_volume(write_nrrd(tmp_path / "b.nrrd", "spacings: 0.5 0.8 2.5"))
    assert caplog.text.count("states no orientation") == 2


def test_stated_modality(tmp_path):
    assert read_volume(write_itk(tmp_path / "a.mha", VOLUME)).meta["modality"] == ""
    content = (tmp_path / "a.mha").read_bytes()
    (tmp_path / "a.mha").write_bytes(content.replace(b"ElementType", b"Modality = MET_MOD_CT\nElementType"))
    assert read_volume(tmp_path / "a.mha").meta["modality"] == "CT"


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
def test_components_and_a_fourth_axis_are_channels(tmp_path, name):
    volumes = np.stack([VOLUME, VOLUME * 2])
    assert_array_equal(read_volume(write_itk(tmp_path / name, np.moveaxis(volumes, 0, -1))), volumes)
    assert_refused(read_mask, tmp_path / name, "2 volumes")
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(volumes.transpose(0, 3, 2, 1), False), tmp_path / name)
    assert_array_equal(read_volume(tmp_path / name), volumes)
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(VOLUME[0]), tmp_path / name)
    assert_refused(read_volume, tmp_path / name, "3D volume is needed")


@pytest.mark.parametrize("name", ["a.nhdr", "a.mhd"])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("../a.raw", "outside its folder"),
        ("{tmp_path}/a.raw", "outside its folder"),
        ("link.raw", "outside its folder"),
        ("gone.raw", r"\(gone.raw\) is missing"),
        ("LIST", "several files"),
        ("a%d.raw 1 4 1", "several files"),
    ],
)
def test_data_file_must_lie_beside_its_header(tmp_path, name, data, cause):
    path = write_itk(tmp_path / "scan" / name, VOLUME)
    (path.parent / "a.raw").rename(tmp_path / "a.raw")
    (path.parent / "link.raw").symlink_to(tmp_path / "a.raw")
    path.write_text(path.read_text().replace("a.raw", data.format(tmp_path=tmp_path)))
    assert_refused(read_volume, path, cause)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("name", ["a.nhdr", "a.mhd"])
def test_data_file_cut_short_is_refused(tmp_path, capfd, name, compress):
    path = write_itk(tmp_path / name, VOLUME, compress=compress)
    cut(files_behind(path)[1], 0.8)
    assert_refused(read_volume, path, "damaged")
    assert capfd.readouterr() == ("", "")


def test_pair_without_its_voxels(tmp_path):
    path = write_with_nibabel(tmp_path / "a.hdr", VOLUME, nibabel.Nifti1Pair)
    cut(tmp_path / "a.img", 0.5)
    assert_refused(read_volume, path, "120 of 240 bytes")
    (tmp_path / "a.img").unlink()
    assert_refused(read_volume, path, r"\(a.img\) is missing")


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
def test_changed_compressed_voxels_never_give_other_values(tmp_path, name):
    volume = np.random.default_rng(0).integers(0, 50, (12, 12, 12), np.int16)
    content = write_itk(tmp_path / name, volume, compress=True).read_bytes()
    for place in range(len(content) - 1000, len(content) - 10, 23):
        (tmp_path / name).write_bytes(content[:place] + bytes([content[place] ^ 0x55]) + content[place + 1 :])
        assert_refused(read_volume, tmp_path / name, "damaged")


def nrrd_with(path, fields):
    header = f"NRRD0005\ntype: short\ndimension: 3\nsizes: 6 5 4\nendian: little\nencoding: raw\n{fields}\n\n"
    path.write_bytes(header.encode() + numbered_volume().astype("<i2").tobytes(order="F"))
    return path


@pytest.mark.parametrize(
    ("fields", "spacing"),
    [
        ('spacings: 0.1 0.2 0.3\nunits: "cm" "cm" "cm"', [1, 2, 3]),
        ('spacings: 100 0.2 3\nunits: "microns" "cm" "mm"', [0.1, 2, 3]),
        ("spacings: nan nan nan", None),
        ("spacings: 2 2 NaN", None),
    ],
)
def test_nrrd_spacings_are_in_millimetres_or_absent(tmp_path, fields, spacing):
    image = read_volume(nrrd_with(tmp_path / "a.nrrd", fields))
    assert image.meta["has_spacing"] == (spacing is not None)
    np.testing.assert_allclose(image.pixdim, spacing or 1)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ("kinds: time space space\nspacings: 40 1 1", "axis 1 is time"),
        ("kinds: time space space space\nspacings: 40 1 1 1", "axis 1 is time"),
        ('spacings: 1 1 1\nunits: "in" "in" "in"', r"unit of length \(in\)"),
    ],
)
def test_nrrd_axes_that_are_no_known_lengths_are_refused(tmp_path, fields, cause):
    assert_refused(read_volume, nrrd_with(tmp_path / "a.nrrd", fields), cause)
