"""Multi-frame ultrasound and X-ray DICOM."""

import io
import logging
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid

from afpe_monai.data.readers import dicom
from afpe_monai.data.readers.container import CONTAINERS, Footage, read_stream
from afpe_monai.data.readers.display import read_display_frames
from afpe_monai.data.readers.formats import format_of
from afpe_monai.data.readers.frames import read_video_stream
from afpe_monai.data.readers.grid import SourceGrid
from afpe_monai.data.readers.guards import check_video_size, damaged
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)

_TWO_DIMENSIONAL = 1  # PS3.3 C.8.5.5.1.1
_CENTIMETRES = 3  # PS3.3 C.8.5.5.1.15


def read_cine(path: Path) -> tuple[Footage, tuple[float, float] | None]:
    """The frames, cropped to the ultrasound image if the header marks it, and their spacing in mm."""
    header = dicom.read_header(path)
    dicom.require_kind(header, "video")
    check_video_size(dicom.frame_count(header), header.Rows, header.Columns)
    if header.file_meta.get("TransferSyntaxUID") in uid.MPEGTransferSyntaxes:
        frames, stream_times, source = _read_mpeg(path, header)
    else:
        frames, stream_times = read_display_frames(path, header, np.uint8), None
        source = SourceGrid(frames.shape)
    if (timestamps := _timestamps(header, len(frames))) is None and (timestamps := stream_times) is None:
        raise InputError(
            "it states no timing (FrameTime, FrameTimeVector or a frame rate). Export it again as a cine."
        )
    (top, left, bottom, right), spacing = calibration(header, path)
    return Footage(frames[:, top:bottom, left:right], timestamps, source.cropped((0, top, left))), spacing


def calibration(header: Dataset, path: Path) -> tuple[list[int], tuple[float, float] | None]:
    """The top, left, bottom and right edges of the ultrasound image, or of all pixels, and the spacing."""
    edges = [0, 0, header.Rows, header.Columns]
    regions = [region for region in dicom.items(header, "SequenceOfUltrasoundRegions") if _is_image(region)]
    boxes = np.array([_box(region) for region in regions]).reshape(-1, 2, 2)
    # Whoever resized the pixels left the old calibration behind.
    if (boxes[:, 1] > edges[2:]).any():
        logger.warning(
            "%s: its ultrasound region exceeds the image, so it is not cropped and its spacing is ignored.",
            path,
        )
        return edges, None
    if len(boxes := boxes[((boxes[:, 0] >= 0) & (boxes[:, 0] < boxes[:, 1])).all(axis=1)]):
        edges = [*boxes[:, 0].min(axis=0), *boxes[:, 1].max(axis=0) + 1]
    return edges, next(filter(None, map(_spacing, regions)), None) or dicom.pixel_spacing(header)


def _read_mpeg(path: Path, header: Dataset) -> Footage:
    content = read_video_stream(path)
    file_format = format_of(content)
    if is_bare := file_format is None or file_format not in CONTAINERS:
        file_format = "hevc" if "HEVC" in header.file_meta.TransferSyntaxUID.name else "h264"
    footage = read_stream(io.BytesIO(content), str(file_format), path)
    if len(footage.frames) < dicom.frame_count(header):
        raise damaged(f"{len(footage.frames)} of {dicom.frame_count(header)} frames")
    # FFmpeg makes up the times of a stream without a container.
    return footage._replace(timestamps=None) if is_bare else footage


def _timestamps(header: Dataset, count: int) -> np.ndarray | None:
    """From the times of acquisition where they are stated, else from a rate."""
    intervals_ms = dicom.numbers(header, "FrameTimeVector")
    if len(intervals_ms) == count and (intervals_ms[1:] > 0).all():
        return np.cumsum([0, *intervals_ms[1:]]) / 1000
    for keyword in ("FrameTime", "CineRate", "RecommendedDisplayFrameRate"):
        if (stated := dicom.number(header, keyword) or 0) > 0:
            return np.arange(count) * (stated / 1000 if keyword == "FrameTime" else 1 / stated)
    return None


def _is_image(region: Dataset) -> bool:
    """Doppler, M-mode and ECG traces are not."""
    return region.get("RegionSpatialFormat") == _TWO_DIMENSIONAL or _spacing(region) is not None


def _box(region: Dataset) -> list[int]:
    """The first row and column, then the last."""
    corners = ("MinY0", "MinX0", "MaxY1", "MaxX1")
    return [int(dicom.number(region, f"RegionLocation{corner}") or 0) for corner in corners]


def _spacing(region: Dataset) -> tuple[float, float] | None:
    units = region.get("PhysicalUnitsYDirection"), region.get("PhysicalUnitsXDirection")
    row_cm, column_cm = dicom.number(region, "PhysicalDeltaY"), dicom.number(region, "PhysicalDeltaX")
    if units != (_CENTIMETRES, _CENTIMETRES) or not row_cm or not column_cm:
        return None
    return 10 * abs(row_cm), 10 * abs(column_cm)
