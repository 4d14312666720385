"""Videos from container files and multi-frame DICOM."""

import logging
from pathlib import Path

import numpy as np
from monai.data import MetaTensor
from pydicom import Dataset

from afpe_monai.data.readers import dicom
from afpe_monai.data.readers.container import CONTAINERS, read_container
from afpe_monai.data.readers.formats import detect_format, unsupported
from afpe_monai.data.readers.guards import check_video_size, reading
from afpe_monai.data.readers.pixels import as_image
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)

_CENTIMETRES = 3  # PS3.3 C.8.5.5.1.15


def read_video(path: Path) -> MetaTensor:
    """Read an upright (1, frames, rows, columns) uint8 video, with seconds in `meta["timestamps"]`."""
    path = Path(path)
    with reading(path):
        file_format = detect_format(path)
        if file_format == "dicom":
            frames, timestamps, spacing = _read_cine(path)
        elif file_format in CONTAINERS:
            (frames, timestamps), spacing = read_container(path, file_format), None
        elif file_format == "picture":
            raise InputError("it is a still picture, not a video.")
        else:
            raise unsupported("video")
        affine = np.diag([timestamps[-1] / (len(frames) - 1), *(spacing or (1, 1)), 1])
        return as_image(frames, affine, path, has_spacing=spacing is not None, timestamps=timestamps)


def _read_cine(path: Path) -> tuple[np.ndarray, np.ndarray, tuple[float, float] | None]:
    header = dicom.read_header(path)
    dicom.require_kind(header, "video")
    check_video_size(dicom.frame_count(header), header.Rows, header.Columns)
    timestamps = _cine_timestamps(header)
    frames = dicom.read_display_frames(path, header, np.uint8)
    return frames, timestamps, _cine_spacing(header, path)


def _cine_timestamps(header: Dataset) -> np.ndarray:
    """From the times of acquisition where they are stated, else from a rate."""
    count = dicom.frame_count(header)
    intervals_ms = dicom.numbers(header, "FrameTimeVector")
    if len(intervals_ms) == count and (intervals_ms[1:] > 0).all():
        return np.cumsum([0, *intervals_ms[1:]]) / 1000
    for keyword in ("FrameTime", "CineRate", "RecommendedDisplayFrameRate"):
        stated = dicom.numbers(header, keyword)
        if len(stated) == 1 and stated[0] > 0:
            return np.arange(count) * (stated[0] / 1000 if keyword == "FrameTime" else 1 / stated[0])
    raise InputError(
        "it states no timing (FrameTime, FrameTimeVector or a frame rate). Export it again as a cine loop."
    )


def _cine_spacing(header: Dataset, path: Path) -> tuple[float, float] | None:
    """From the first region that measures length both ways; Doppler and M-mode traces do not."""
    for region in header.get("SequenceOfUltrasoundRegions") or ():
        units = region.get("PhysicalUnitsYDirection"), region.get("PhysicalUnitsXDirection")
        cm = np.abs([*dicom.numbers(region, "PhysicalDeltaY"), *dicom.numbers(region, "PhysicalDeltaX")])
        if units != (_CENTIMETRES, _CENTIMETRES) or len(cm) != 2 or not cm.all():
            continue
        bottom, right = region.get("RegionLocationMaxY1") or 0, region.get("RegionLocationMaxX1") or 0
        # Whoever resized the pixels left the old calibration behind.
        if bottom > header.Rows or right > header.Columns:
            logger.warning(
                "%s: its spacing is ignored: the ultrasound region is larger than the image.",
                path,
            )
            return None
        return 10 * cm[0], 10 * cm[1]
    return dicom.pixel_spacing(header)
