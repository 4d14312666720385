import io
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pydicom import uid

from afpe_monai.data.readers import container, read_video
from tests.data.readers.builders import (
    cut,
    item,
    movie,
    picture,
    replace_frames,
    write_cine,
    write_gif,
    write_mpeg_cine,
    write_video,
)
from tests.data.readers.checks import assert_leads_back, assert_refused

MOVIE = movie()
RGB = np.stack([MOVIE] * 3, axis=-1)
NOISE = np.random.default_rng(0).integers(0, 256, (40, 32, 48), np.uint8)


def assert_is_movie(path, loss):
    video = read_video(path)
    assert (video.shape, video.dtype) == ((1, 12, 32, 48), torch.uint8)
    assert_allclose(video.numpy()[0].astype(int), MOVIE, atol=loss)
    assert_allclose(video.meta["timestamps"], np.arange(12) / 50)
    assert_allclose(video.affine, np.diag([0.02, 1, 1, 1]))
    assert video.meta["has_spacing"] is False


@pytest.mark.parametrize(
    ("name", "options", "loss"),
    [
        ("a.avi", {}, 4),
        ("a.avi", {"codec": "ffv1"}, 0),
        ("a.avi", {"codec": "rawvideo", "pixel_format": "bgr24"}, 0),
        ("a.avi", {"codec": "mpeg4"}, 6),
        ("a.avi", {"codec": "libx264"}, 6),
        ("a.mp4", {}, 6),
        ("a.mp4", {"pixel_format": "yuvj420p"}, 6),
        ("a.mp4", {"pixel_format": "yuv420p10le"}, 6),
        ("a.mp4", {"audio_seconds": 2}, 6),
        ("a.mp4", {"options": {"movflags": "frag_keyframe+empty_moov"}}, 6),
        ("Écho 1.MOV", {}, 6),
        ("a.mkv", {}, 6),
        ("a.mkv", {"codec": "ffv1"}, 0),
        ("a.mkv", {"audio_seconds": 2}, 6),
        ("a.webm", {"codec": "libvpx-vp9"}, 6),
        ("a.mpg", {"codec": "mpeg1video"}, 6),
        ("a.mpeg", {"codec": "mpeg2video"}, 6),
        ("a.m2v", {"codec": "mpeg2video"}, 6),
        ("a.ts", {}, 6),
    ],
)
def test_every_container_reads_the_same(tmp_path, name, options, loss):
    assert_is_movie(write_video(tmp_path / name, MOVIE, **options), loss)


@pytest.mark.parametrize(
    ("pixels", "options", "loss"),
    [
        (MOVIE, {}, 0),
        (MOVIE, {"WindowCenter": 128, "WindowWidth": 256, "syntax": uid.RLELossless}, 0),
        (MOVIE.astype(np.int16) * 4, {}, 0),
        (255 - MOVIE, {"photometric": "MONOCHROME1"}, 0),
        (RGB, {"photometric": "RGB"}, 0),
        (RGB, {"photometric": "YBR_FULL_422", "syntax": uid.JPEGBaseline8Bit}, 3),
        (np.where([True, False, False], RGB, 128).astype(np.uint8), {"photometric": "YBR_FULL"}, 0),
        (MOVIE, {"FrameTime": None, "CineRate": 50}, 0),
        (MOVIE, {"FrameTime": 0, "RecommendedDisplayFrameRate": 50}, 0),
    ],
)
def test_every_cine_reads_the_same(tmp_path, pixels, options, loss):
    assert_is_movie(write_cine(tmp_path / "a", pixels, **options), loss)


@pytest.mark.parametrize("name", ["a.avi", "a.mp4", "a.mkv"])
def test_metadata_that_is_not_utf8(tmp_path, name):
    content = write_video(tmp_path / name, MOVIE).read_bytes()
    assert b"Lavf" in content  # The muxer's name, which it writes as metadata.
    (tmp_path / name).write_bytes(content.replace(b"Lavf", "Écho".encode("latin-1")))
    assert_is_movie(tmp_path / name, 6)


def test_h264_black_is_0_and_white_is_255(tmp_path):
    frames = np.zeros((4, 32, 48), np.uint8)
    frames[2:] = 255
    assert_allclose(
        read_video(write_video(tmp_path / "a.mp4", frames)).numpy()[0].astype(int), frames, atol=1
    )


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_rotation_flag_is_applied(tmp_path, turns, mirror):
    stored = np.rot90(MOVIE[..., ::-1] if mirror else MOVIE, -turns, axes=(1, 2))
    path = write_video(tmp_path / "a.mp4", stored, rotation=90 * turns, mirror=mirror)
    assert_is_movie(path, 6)
    assert_leads_back(read_video(path), stored, 6)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.dcm"])
def test_variable_rate_keeps_each_time(tmp_path, name):
    times = np.array([0, 20, 40, 100, 120, 300])
    if name == "a.dcm":
        path = write_cine(tmp_path / name, MOVIE[:6], FrameTimeVector=np.diff(times, prepend=0).tolist())
    else:
        path = write_video(tmp_path / name, MOVIE[:6], milliseconds=times.tolist())
    video = read_video(path)
    assert_allclose(video.meta["timestamps"], times / 1000)
    assert video.affine[0, 0].item() == pytest.approx(0.06)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
@pytest.mark.parametrize("fps", [1, 18, Fraction(30000, 1001), 138])
def test_other_rates(tmp_path, name, fps):
    video = read_video(write_video(tmp_path / name, MOVIE, fps))
    assert_allclose(video.meta["timestamps"], np.arange(12) / float(fps), atol=1e-3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_time_counts_from_the_first_frame(tmp_path, name):
    assert_is_movie(write_video(tmp_path / name, MOVIE, milliseconds=range(5000, 5240, 20)), 6)


def test_mp4_trimmed_by_an_edit_list_is_not_damaged(tmp_path, caplog):
    path = write_video(
        tmp_path / "a.mp4", np.concatenate([MOVIE[:3], MOVIE]), milliseconds=range(-60, 240, 20)
    )
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == 15
    assert_is_movie(path, 6)
    assert not caplog.text


def test_frames_before_the_first_key_frame_are_reported(tmp_path, caplog):
    whole = write_video(tmp_path / "whole.mkv", np.tile(MOVIE[:1], (300, 1, 1)))
    with av.open(str(whole)) as source, av.open(str(tmp_path / "a.mkv"), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux() if packet.size][10:]
        shown = len(packets) - [packet.is_keyframe for packet in packets].index(True)
        for packet in packets:
            packet.stream = stream
            target.mux(packet)
    assert read_video(tmp_path / "a.mkv").shape[1] == shown
    assert f"only {shown} of its 290 frames" in caplog.text


def test_relative_name_with_a_colon(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_is_movie(write_video(Path("echo:1.avi"), MOVIE), 4)


@pytest.mark.parametrize("fraction", [0.3, 0.5, 0.9, 0.97])
@pytest.mark.parametrize(
    ("name", "options"), [("a.avi", {}), ("a.mkv", {}), ("a.mp4", {}), ("a.mp4", {"movflags": "faststart"})]
)
def test_truncated_video_is_refused(tmp_path, name, options, fraction):
    assert_refused(
        read_video, cut(write_video(tmp_path / name, NOISE, options=options), fraction), "cut short"
    )


def test_avi_cut_between_frames_gives_both_counts(tmp_path):
    path = write_video(tmp_path / "a.avi", NOISE)
    with av.open(str(path)) as container:
        start = list(container.demux())[18].pos
    path.write_bytes(path.read_bytes()[: start - 8])
    assert_refused(read_video, path, "18 of 40 frames")


def test_cine_with_fewer_frames_than_it_states(tmp_path):
    path = write_cine(tmp_path / "a", MOVIE, syntax=uid.JPEGBaseline8Bit, NumberOfFrames=13)
    assert_refused(read_video, path, "damaged")


def test_stills_are_refused(tmp_path):
    Image.fromarray(picture()).save(tmp_path / "a.png")
    assert_refused(read_video, tmp_path / "a.png", "still picture")
    for name in ("a.avi", "a.mp4", "a.mkv"):
        assert_refused(read_video, write_video(tmp_path / name, MOVIE[:1]), "still picture")
    assert_refused(read_video, write_cine(tmp_path / "a", MOVIE[0]), r"1 frame\) is not a video")


def test_cine_without_timing_is_refused(tmp_path):
    assert_refused(read_video, write_cine(tmp_path / "a", MOVIE, FrameTime=None), "no timing")


def region(units_x=3, right=47):
    return item(
        PhysicalUnitsXDirection=units_x,
        PhysicalUnitsYDirection=3,
        PhysicalDeltaX=0.03,
        PhysicalDeltaY=0.05,
        RegionLocationMaxX1=right,
        RegionLocationMaxY1=31,
    )


def test_spacing_comes_from_the_region_that_measures_length(tmp_path):
    m_mode = region(units_x=4)
    m_mode.PhysicalDeltaX = 0.004
    video = read_video(write_cine(tmp_path / "a", MOVIE, SequenceOfUltrasoundRegions=[m_mode, region()]))
    assert video.meta["has_spacing"] is True
    assert_allclose(video.affine, np.diag([0.02, 0.5, 0.3, 1]))


@pytest.mark.parametrize(
    ("tags", "seconds"),
    [
        ({"FrameIncrementPointer": 0x00181063, "FrameTimeVector": [0] + [50] * 11}, 0.02),
        ({"FrameIncrementPointer": 0x00181065, "FrameTimeVector": [0] + [50] * 11}, 0.05),
        ({"FrameIncrementPointer": [0x00181065, 0x00181063], "FrameTimeVector": [0, 50]}, 0.02),
        ({"FrameTime": None, "ActualFrameDuration": 16, "RecommendedDisplayFrameRate": 25}, 0.016),
    ],
)
def test_timing_is_that_of_the_acquisition_as_the_pointer_names_it(tmp_path, tags, seconds):
    video = read_video(write_cine(tmp_path / "a", MOVIE, **tags))
    assert_allclose(video.meta["timestamps"], np.arange(12) * seconds)


def test_regions_side_by_side_are_not_one_video(tmp_path, caplog):
    small, large, colour = region(right=15), region(), region(right=40)
    large.RegionLocationMinX0, large.PhysicalDeltaX, colour.RegionLocationMinX0 = 16, 0.07, 30
    video = read_video(write_cine(tmp_path / "a", MOVIE, SequenceOfUltrasoundRegions=[small, large, colour]))
    assert_array_equal(video[0], MOVIE[..., 16:])
    assert_allclose(video.affine, np.diag([0.02, 0.5, 0.7, 1]))
    assert "several ultrasound images" in caplog.text


def test_region_of_a_resized_cine_is_not_believed(tmp_path, caplog):
    video = read_video(write_cine(tmp_path / "a", MOVIE, SequenceOfUltrasoundRegions=[region(right=95)]))
    assert video.meta["has_spacing"] is False
    assert_array_equal(video.affine.diag()[1:], [1, 1, 1])
    assert "spacing is ignored" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize("name", ["a.avi", "a.mp4"])
def test_decoding_starts_no_thread_that_a_forked_worker_could_wait_for(tmp_path, monkeypatch, name):
    def threads():
        return {task.name for task in Path("/proc/self/task").iterdir()}

    path = write_video(tmp_path / name, movie(4, 256, 256))
    before, started = threads(), []
    monkeypatch.setattr(
        container, "_upright", lambda _: started.append(threads() - before) or container._AS_STORED
    )
    container.read_container(path, name[2:])
    assert started == [set()] * 4


def test_gif(tmp_path, caplog):
    assert_is_movie(write_gif(tmp_path / "a.gif", MOVIE), 0)
    video = read_video(write_gif(tmp_path / "a.gif", MOVIE[:4], [30, 100, 50, 50]))
    assert_allclose(video.meta["timestamps"], [0, 0.03, 0.13, 0.18])
    assert not caplog.text


def test_gif_without_timing_says_what_is_assumed(tmp_path, caplog):
    video = read_video(write_gif(tmp_path / "a.gif", MOVIE, 0))
    assert_allclose(video.meta["timestamps"], np.arange(12) / 10)
    assert "10 frames a second are assumed" in caplog.text


def test_gif_that_is_cut_or_still_is_refused(tmp_path):
    assert_refused(read_video, cut(write_gif(tmp_path / "a.gif", MOVIE), 0.7), "cut short")
    assert_refused(read_video, write_gif(tmp_path / "a.gif", MOVIE[:1]), "still picture")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"FrameTime": None},
        {"suffix": ".ts"},
        {"suffix": ".h264"},
        {"suffix": ".mpg", "codec": "mpeg2video", "syntax": uid.MPEG2MPML},
        {"suffix": ".m2v", "codec": "mpeg2video", "syntax": uid.MPEG2MPML},
    ],
)
def test_video_stream_inside_dicom(tmp_path, options):
    assert_is_movie(write_mpeg_cine(tmp_path / "a", MOVIE, **options), 6)


def test_video_stream_inside_dicom_must_be_whole_and_timed(tmp_path):
    assert_refused(read_video, write_mpeg_cine(tmp_path / "a", MOVIE, NumberOfFrames=13), "12 of 13 frames")
    assert_refused(read_video, write_mpeg_cine(tmp_path / "a", MOVIE, ".h264", FrameTime=None), "no timing")


def jpeg(frame, **options):
    """Without the JFIF segment, which would name the colour space."""
    stream = io.BytesIO()
    Image.fromarray(frame).save(stream, "JPEG", quality=98, **options)
    content = stream.getvalue()
    return content[:2] + content[20:] if content[6:10] == b"JFIF" else content


@pytest.mark.parametrize(
    ("photometric", "options"),
    [
        ("RGB", {"subsampling": "4:2:2"}),
        ("RGB", {"subsampling": "4:4:4"}),
        ("RGB", {"keep_rgb": True}),
        ("YBR_FULL", {"extra": b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\x01"}),
    ],
)
def test_jpeg_colours_are_converted_once_whatever_the_header_says(tmp_path, photometric, options):
    path = write_cine(tmp_path / "a", RGB, photometric=photometric)
    assert_is_movie(replace_frames(path, [jpeg(frame, **options) for frame in RGB], uid.JPEGBaseline8Bit), 3)


def test_raw_ycbcr_labelled_rgb(tmp_path, caplog):
    ycbcr = np.where([True, False, False], RGB, 128).astype(np.uint8)
    assert_is_movie(write_cine(tmp_path / "a", ycbcr, photometric="RGB"), 0)
    assert "its pixels are YCbCr" in caplog.text


def box(top, bottom, left, right, **tags):
    marked = region(right=right)
    marked.update(
        {"RegionLocationMinY0": top, "RegionLocationMaxY1": bottom, "RegionLocationMinX0": left} | tags
    )
    return marked


def test_cine_is_cropped_to_its_ultrasound_regions(tmp_path):
    colour_box, tissue = box(8, 12, 15, 20), box(4, 23, 10, 39)
    trace = box(25, 31, 0, 47, PhysicalUnitsXDirection=4, RegionSpatialFormat=4)
    video = read_video(
        write_cine(tmp_path / "a", MOVIE, SequenceOfUltrasoundRegions=[colour_box, trace, tissue])
    )
    assert_array_equal(video[0], MOVIE[:, 4:24, 10:40])
    assert_allclose(video.affine, np.diag([0.02, 0.5, 0.3, 1]))
    assert_leads_back(video, MOVIE)
