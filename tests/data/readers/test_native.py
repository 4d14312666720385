"""Lossless JPEG and JPEG-LS, and the process that keeps their decoders from harming ours."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pydicom
import pytest
from numpy.testing import assert_array_equal
from pydicom import uid
from pydicom.encaps import generate_frames

from afpe_monai.data.readers import read_radiograph, read_video, read_volume
from tests.data.readers import builders as write
from tests.data.readers.checks import assert_refused

GREY, MOVIE, VOLUME = write.picture(), write.movie(), write.numbered_volume((16, 12, 4))


def lossless(path, pixels=GREY):
    return write.compress_losslessly(write.write_dicom(path, pixels))


@pytest.mark.parametrize("pixels", [GREY, GREY.astype(np.uint16) * 16, GREY.astype(np.int16) * 4 - 500])
def test_lossless_radiographs(tmp_path, capfd, pixels):
    path = lossless(tmp_path / "a", pixels)
    assert pydicom.dcmread(path).file_meta.TransferSyntaxUID == uid.JPEGLosslessSV1
    assert_array_equal(read_radiograph(path)[0], GREY)
    path = write.write_dicom(tmp_path / "b", pixels, syntax=uid.JPEGLSLossless)
    assert_array_equal(read_radiograph(path)[0], GREY)
    assert capfd.readouterr() == ("", "")


def test_lossless_series_and_cine(tmp_path):
    for file in write.write_series(tmp_path / "ct", VOLUME).iterdir():
        write.compress_losslessly(file)
    assert_array_equal(read_volume(tmp_path / "ct")[0], VOLUME)
    assert_array_equal(
        read_video(write.compress_losslessly(write.write_cine(tmp_path / "a", MOVIE)))[0], MOVIE
    )


@pytest.mark.parametrize(
    "harm",
    [
        lambda stream: stream[: len(stream) // 2] + b"\xff\xd9",
        lambda stream: stream[:30],
        lambda stream: stream.replace(b"\xff\xc4", b"\xff\x00"),
        lambda stream: stream.replace(b"\x00\x28\x00\x3c", b"\xf0\x00\xf0\x00"),
    ],
    ids=["half the pixels", "half the header", "no table", "huge"],
)
def test_damaged_stream_is_refused_in_silence_and_the_next_file_is_read(tmp_path, capfd, harm):
    path = lossless(tmp_path / "a")
    stream = next(generate_frames(pydicom.dcmread(path).PixelData, number_of_frames=1))
    assert_refused(
        read_radiograph, write.replace_frames(path, [harm(stream)], uid.JPEGLosslessSV1), "damaged"
    )
    assert_array_equal(read_radiograph(lossless(tmp_path / "b"))[0], GREY)
    assert capfd.readouterr() == ("", "")


def test_threads_get_their_own_answers(tmp_path):
    paths = [lossless(tmp_path / str(level), np.full((8, 8), level, np.uint8)) for level in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert [image.max().item() for image in pool.map(read_radiograph, paths)] == list(range(8))


def _exit_with_first_pixel(path):
    os._exit(int(read_radiograph(path).numpy()[0, 0, 0]))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_loader_worker_decodes_too(tmp_path):
    path = lossless(tmp_path / "a", np.full((8, 8), 7, np.uint8))
    read_radiograph(path)
    worker = multiprocessing.get_context("fork").Process(
        target=_exit_with_first_pixel, args=[path], daemon=True
    )
    worker.start()
    worker.join(120)
    assert worker.exitcode == read_radiograph(path).max().item() == 7
