"""Video files, and the video streams inside DICOM, through FFmpeg."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np
from nibabel.orientations import apply_orientation

from afpe_monai.data.readers.guards import MAX_PIXELS, check_video_size, damaged
from afpe_monai.data.readers.pixels import open_image
from afpe_monai.data.readers.stored import Ornt, SourceGrid
from afpe_monai.errors import InputError

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

logger = logging.getLogger(__name__)

CONTAINERS = ("avi", "mp4", "matroska", "gif", "mpeg", "mpegts", "mpegvideo")

_STATE_THEIR_LENGTH = ("avi", "mp4", "matroska")
_AS_STORED: Ornt = ((0, 1), (1, 1), (2, 1))
_ROUNDING_S = 0.002
_AUDIO_PADDING_S = 0.2  # An audio encoder's padding may count in the stated duration.


class Video(NamedTuple):
    """Upright grey frames as (frames, rows, columns), and the seconds to each if the stream has times."""

    frames: np.ndarray
    timestamps: np.ndarray | None
    source: SourceGrid


def read_container(path: Path, file_format: str) -> Video:
    with path.open("rb") as file:
        if file_format == "gif":
            _check_gif(file, path)
        return read_stream(file, file_format, path)


def read_stream(file: BinaryIO, file_format: str, name: Path) -> Video:
    with _open(file, file_format) as (container, stream):
        count = _count_frames(container, stream, file_format)
    with _open(file, file_format) as (container, stream):
        frames, times, ornt = _decode(container, stream)
        rate = stream.guessed_rate
    if len(frames) < 2:
        raise damaged(f"only {len(frames)} of its frames can be decoded")
    if len(frames) < count:  # No error: a video cut between key frames starts with some that no player shows.
        logger.warning("%s: only %d of its %d frames can be decoded.", name, len(frames), count)
    # Frames leave the decoder in display order, but from an AVI they carry the times of decoding order.
    timestamps = np.sort(np.array(times, dtype=np.float64))
    if rate and file_format in ("mpeg", "mpegvideo") and not (np.diff(timestamps) > 0).all():
        timestamps = np.arange(len(frames)) / float(rate)  # MPEG's rate is fixed, and few frames are stamped.
    shape = (len(frames), *frames[0].shape)
    source = SourceGrid.reoriented([shape[axis] for axis, _ in ornt], ornt)
    is_timed = (np.diff(timestamps) > 0).all()
    return Video(np.stack(frames), timestamps - timestamps[0] if is_timed else None, source)


def _check_gif(file: BinaryIO, path: Path) -> None:
    """FFmpeg says nothing when a GIF breaks off, or when it makes up the timing."""
    with open_image(path, ["GIF"]) as image:
        if not image.info.get("duration") and getattr(image, "is_animated", False):
            logger.warning("%s: it states no timing, so 10 frames a second are assumed.", path)
    file.seek(max(path.stat().st_size - 4096, 0))
    if not file.read().rstrip(b"\0\r\n ").endswith(b"\0;"):
        raise damaged("it lacks a GIF's end mark")


@contextmanager
def _open(file: BinaryIO, file_format: str) -> Iterator[tuple[InputContainer, VideoStream]]:
    import av

    # PyAV 18 fails on metadata that is not UTF-8 unless told otherwise; 19 copes, and has no such option.
    leniency: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
    file.seek(0)
    # Given an open file and its format, FFmpeg never takes a name for a protocol or content for a playlist.
    with av.open(file, "r", format=file_format, **leniency) as container:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream):
            raise InputError("it is damaged, or holds no video track.")
        if stream.codec_context is None:
            raise InputError("its codec cannot be decoded. Convert it to H.264 in MP4.")
        # Threads outlive the file until Python collects it, and a forked worker that does so hangs on them.
        stream.codec_context.thread_count = 1
        yield container, stream


def _count_frames(container: InputContainer, stream: VideoStream, file_format: str) -> int:
    """Count the frames without decoding them, and refuse a video that is too long, cut short or a still.

    The header's count will not do: MKV has none, and a sound AVI or MP4 states more frames than it
    shows if some were dropped or trimmed. So packets are counted, and completeness is judged by time.
    """
    is_avi = file_format == "avi"
    times = []
    trimmed = 0
    end = 0.0
    for packet in container.demux():
        if not packet.size or packet.is_corrupt:
            continue
        start = packet.dts if is_avi else packet.pts
        seconds = float((start or 0) * (packet.time_base or 0))
        end = max(end, seconds + float((packet.duration or 0) * (packet.time_base or 0)))
        if packet.stream is stream:
            times.append(seconds)
            trimmed += packet.is_discard
            check_video_size(len(times), stream.codec_context.height, stream.codec_context.width)
    interval = (max(times) - min(times)) / (len(times) - 1) if len(times) > 1 else 0.0
    slack = max(interval / 2, _ROUNDING_S)
    if is_avi:
        # FFmpeg shortens the duration of a cut AVI to fit, but leaves its count.
        stated = float(stream.frames * (stream.time_base or 0))
        end = max(times, default=0) + (interval or float(stream.time_base or 0))
    else:
        stated = (container.duration or 0) / 1e6 if file_format in _STATE_THEIR_LENGTH else 0
        slack += _AUDIO_PADDING_S * (len(container.streams) > 1)
    if not times or end + slack < stated:
        expected = f" of {stream.frames}" if stream.frames else ""
        raise damaged(f"it breaks off after {len(times)}{expected} frames")
    if len(times) == 1:
        raise InputError("it is a still picture of one frame, not a video.")
    return len(times) - trimmed


def _decode(container: InputContainer, stream: VideoStream) -> tuple[list[np.ndarray], list[float], Ornt]:
    from av.video.reformatter import VideoReformatter

    stream.codec_context.options = {"max_pixels": str(2 * MAX_PIXELS)}  # FFmpeg counts its padding too.
    reformatter = VideoReformatter()  # One for all frames: setting it up costs more than a small frame.
    frames: list[np.ndarray] = []
    times = []
    ornt = _AS_STORED
    for frame in container.decode(stream):
        if frame.is_corrupt:
            raise damaged(f"frame {len(frames) + 1} has errors")
        check_video_size(len(frames) + 1, frame.height, frame.width)
        grey = reformatter.reformat(frame, format="gray", threads=1).to_ndarray()
        ornt = _upright(frame)
        frames.append(apply_orientation(grey[None], np.array(ornt))[0].copy())
        times.append(frame.time)
        if frames[-1].shape != frames[0].shape:
            raise InputError(f"its size changes at frame {len(frames)}. Cut it into separate videos.")
    return frames, times, ornt


def _upright(frame: VideoFrame) -> Ornt:
    """The rotation or flip of the display matrix, which shows the pixel at (x, y) at (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return _AS_STORED
    (a, b), (c, d) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
    rows, columns = ((2, c), (1, b)) if abs(b) > abs(a) else ((1, d), (2, a))
    return (0, 1), *((axis, -1 if factor < 0 else 1) for axis, factor in (rows, columns))
