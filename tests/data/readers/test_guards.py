"""Limits, and files of every format that are missing, cut short or corrupted."""

import os
import struct
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from afpe_monai.data.readers import container, guards, read_radiograph, read_video, read_volume
from afpe_monai.errors import InputError
from tests.data.readers import builders
from tests.data.readers.builders import cut, write_cine, write_dicom, write_nifti, write_series, write_video
from tests.data.readers.checks import assert_refused

GREY, MOVIE, VOLUME = builders.picture(), builders.movie(), builders.numbered_volume()
KINDS = {read_radiograph: "radiograph", read_volume: "volume", read_video: "video"}
FORMS = {
    **{
        f"a.{suffix}": (read_radiograph, lambda path: Image.fromarray(GREY).save(path))
        for suffix in ("png", "jpg", "tif", "webp", "bmp")
    },
    "plain.dcm": (read_radiograph, lambda path: write_dicom(path, GREY, WindowCenter=99, WindowWidth=200)),
    "rle.dcm": (read_radiograph, lambda path: write_dicom(path, GREY, syntax=uid.RLELossless)),
    "j2k.dcm": (read_radiograph, lambda path: write_dicom(path, GREY, syntax=uid.JPEG2000Lossless)),
    "003.dcm": (read_volume, lambda path: write_series(path.parent, VOLUME, SeriesInstanceUID="1.2")),
    "a.nii": (read_volume, lambda path: write_nifti(path, VOLUME)),
    "a.nii.gz": (read_volume, lambda path: write_nifti(path, VOLUME)),
    "a.npy": (read_volume, lambda path: np.save(path, VOLUME)),
    "a.npz": (read_volume, lambda path: np.savez_compressed(path, VOLUME)),
    "cine.dcm": (read_video, lambda path: write_cine(path, MOVIE, syntax=uid.JPEGBaseline8Bit)),
    **{
        f"a.{suffix}": (read_video, lambda path: write_video(path, MOVIE)) for suffix in ("avi", "mp4", "mkv")
    },
}


def test_any_error_while_reading_names_the_file_and_keeps_its_cause():
    with (
        pytest.raises(InputError, match=r"^scan: .*KeyError: 'gone'.*report") as caught,
        guards.reading("scan"),
    ):
        raise KeyError("gone")
    assert isinstance(caught.value.__cause__, KeyError)
    with pytest.raises(ImportError), guards.reading("scan"):
        __import__("av.gone")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FORMS)
def test_file_cut_short_is_refused(tmp_path, name):
    reader, write = FORMS[name]
    write(tmp_path / name)
    assert_refused(reader, cut(tmp_path / name, 0.92), "damaged")


@pytest.mark.parametrize("reader", KINDS)
def test_files_that_are_no_input(tmp_path, reader):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("<html>Not found</html>")
    os.mkfifo(tmp_path / "pipe")
    for name, cause in {
        "missing": "no such file",
        "empty": "empty",
        "text": "Use .*DICOM",
        "pipe": "empty",
    }.items():
        assert_refused(reader, tmp_path / name, cause)


# The files below hold far fewer pixels than their headers state, so decoding them would give another error.


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [8193, 10_000, 100_000])
def test_pixel_limit_from_a_png_header(tmp_path, side):
    Image.fromarray(GREY).save(tmp_path / "a.png")
    content = (tmp_path / "a.png").read_bytes()
    chunk = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    (tmp_path / "a.png").write_bytes(
        content[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + content[33:]
    )
    assert_refused(read_radiograph, tmp_path / "a.png", "over the limit of 67,108,864")


def test_limits_from_dicom_headers(tmp_path):
    assert_refused(
        read_radiograph, write_dicom(tmp_path / "a", GREY, Rows=9000, Columns=9000), "over the limit"
    )
    assert_refused(
        read_volume, write_series(tmp_path / "b", VOLUME, Rows=20000, Columns=20000), "over the limit"
    )
    assert_refused(
        read_video, write_cine(tmp_path / "c", MOVIE, NumberOfFrames=20001), "limit of 20,000 frames"
    )
    large = write_cine(tmp_path / "d", MOVIE, NumberOfFrames=513, Rows=2048, Columns=2048)
    assert_refused(read_video, large, "limit of 512 frames of 2048 x 2048")


@pytest.mark.parametrize("syntax", [uid.DeflatedExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
def test_a_dicom_file_large_enough_to_be_checked_for_deflation_is_read(tmp_path, syntax):
    noise = np.random.default_rng(0).integers(0, 256, (1100, 1100), np.uint8)
    np.testing.assert_array_equal(
        read_radiograph(write_dicom(tmp_path / "a", noise, syntax=syntax))[0], noise
    )


def test_voxel_limit_from_nifti_and_numpy_headers(tmp_path):
    write_nifti(tmp_path / "a.nii.gz", VOLUME, dim=[3, 1024, 1024, 1025, 1, 1, 1, 1])
    with (tmp_path / "a.npy").open("wb") as stream:
        header = {"descr": "|u1", "fortran_order": False, "shape": (1024, 1024, 1025)}
        np.lib.format.write_array_header_1_0(stream, header)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.write(tmp_path / "a.npy", "a.npy")
    for name in ("a.nii.gz", "a.npy", "a.npz"):
        assert_refused(read_volume, tmp_path / name, "1024 x 1024 x 1025 voxels are over the limit")


@pytest.mark.parametrize("name", ["a.avi", "a.mp4", "a.mkv", "a.ts"])
def test_frame_limit_before_decoding(tmp_path, monkeypatch, name):
    monkeypatch.setattr(guards, "MAX_FRAMES", 11)
    monkeypatch.delattr(container, "_decode")
    assert_refused(read_video, write_video(tmp_path / name, MOVIE), "limit of 11 frames")
