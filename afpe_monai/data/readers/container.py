"""AVI, MP4, MOV and MKV files, through FFmpeg."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from afpe_monai.data.readers.guards import MAX_PIXELS, check_video_size, damaged
from afpe_monai.errors import InputError

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

CONTAINERS = ("avi", "mp4", "matroska")

_AUDIO_SLACK_S = 0.2  # An audio encoder's padding may count in the stated duration.


def read_container(path: Path, file_format: str) -> tuple[np.ndarray, np.ndarray]:
    """Grey frames as (frames, rows, columns), and the seconds from the first to each."""
    import av

    # Given an open file and its format, FFmpeg never takes a name for a protocol or content for a playlist.
    with (
        path.open("rb") as file,
        av.open(file, format=file_format, metadata_errors="replace") as container,
    ):
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream):
            raise InputError("it holds no video track.")
        if stream.codec_context is None:
            raise InputError("its codec cannot be decoded. Convert it to H.264 in MP4.")
        check_video_size(_stated_frames(stream), stream.height, stream.width)
        stream.codec_context.options = {"max_pixels": str(2 * MAX_PIXELS)}
        frames, times, end = _decode(container, stream)
        if len(frames) > 1:
            timestamps = _timestamps(times)
            _check_complete(container, stream, timestamps, end)
            return np.stack(frames), timestamps
        if stream.frames > 1 or not frames:
            raise damaged(f"only {len(frames)} of its frames can be decoded")
        raise InputError("it is a still picture of one frame, not a video.")


def _stated_frames(stream: VideoStream) -> int:
    """The header's count, or for MKV, which has none, an estimate."""
    seconds = (getattr(stream.container, "duration", None) or 0) / 1e6
    return max(1, stream.frames or int(seconds * (stream.average_rate or 0)))


def _decode(container: InputContainer, stream: VideoStream) -> tuple[list[np.ndarray], list[float], float]:
    """The frames, their times, and the time at which the last packet of any track ends."""
    from av.video.reformatter import VideoReformatter

    reformatter = VideoReformatter()  # One for all frames: setting it up costs more than a small frame.
    frames: list[np.ndarray] = []
    times = []
    end = 0.0
    for packet in container.demux():
        if packet.pts is not None and packet.time_base:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is not stream:
            continue
        if packet.is_corrupt:
            raise damaged(f"it breaks off after {len(frames)} of {_stated_frames(stream)} frames")
        for frame in stream.decode(packet):
            if frame.is_corrupt:
                raise damaged(f"frame {len(frames) + 1} has errors")
            check_video_size(len(frames) + 1, frame.height, frame.width)
            grey = reformatter.reformat(frame, format="gray").to_ndarray()
            frames.append(_upright(grey, frame).copy())
            times.append(frame.time)
            if frames[-1].shape != frames[0].shape:
                raise InputError(f"its size changes at frame {len(frames)}. Cut it into separate videos.")
    return frames, times, end


def _upright(grey: np.ndarray, frame: VideoFrame) -> np.ndarray:
    """Apply the display matrix, which shows the pixel at (x, y) at (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return grey
    (a, b), (c, d) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
    if abs(b) > abs(a):
        grey, a, d = grey.T, c, b
    return grey[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _timestamps(times: list[float]) -> np.ndarray:
    # Frames leave the decoder in display order, but from an AVI they carry the times of decoding order.
    ordered = np.sort(np.array(times, dtype=np.float64))
    if not (np.diff(ordered) > 0).all():
        raise InputError("its frames have no usable timing. Convert it again with a stated frame rate.")
    return ordered - ordered[0]


def _check_complete(
    container: InputContainer, stream: VideoStream, timestamps: np.ndarray, end: float
) -> None:
    """Compare time, not counts: a sound file has fewer frames than it states if some were dropped or trimmed."""
    interval = timestamps[-1] / (len(timestamps) - 1)
    slack = interval / 2
    if container.format.name == "avi":
        # FFmpeg shortens the duration of a cut AVI to fit, but leaves its count.
        stated, end = float(stream.frames * (stream.time_base or 0)), timestamps[-1] + interval
    else:
        stated = (container.duration or 0) / 1e6
        slack += _AUDIO_SLACK_S * (len(container.streams) > 1)
    if end + slack < stated:
        raise damaged(f"it breaks off after {len(timestamps)} of {_stated_frames(stream)} frames")
