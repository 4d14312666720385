"""Radiographs, ultrasound stills and cines: DICOM images that lie in no volume."""

import io
import logging
from itertools import compress
from pathlib import Path

import numpy as np
from nibabel.orientations import apply_orientation
from pydicom import Dataset, uid
from pydicom.datadict import keyword_for_tag

from afpe_monai.data.readers import dicom
from afpe_monai.data.readers.container import CONTAINERS, Video, read_stream
from afpe_monai.data.readers.dicom.frames import read_display_frames, read_video_stream
from afpe_monai.data.readers.formats import format_of
from afpe_monai.data.readers.guards import check_image_size, check_video_size, damaged
from afpe_monai.data.readers.pixels import EXIF_ORIENTATIONS
from afpe_monai.data.readers.stored import Ornt, SourceGrid
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)

_TWO_DIMENSIONAL = 1  # PS3.3 C.8.5.5.1.1
_CENTIMETRES = 3  # PS3.3 C.8.5.5.1.15
_SAME_SIZE = 0.95
# The times of acquisition before the rates of display (PS3.3 C.7.6.5).
_TIMING = ("FrameTimeVector", "FrameTime", "ActualFrameDuration", "CineRate", "RecommendedDisplayFrameRate")
_ROTATIONS = [EXIF_ORIENTATIONS[code] for code in (1, 3, 6, 8)]
_OPPOSITE = dict(zip("LRAPHF", "RLPAFH", strict=True))
_OWN_CONVENTIONS = ("MG", "IO", "PX")  # Mammograms and dental images are not hung like a standing patient.


def read_cine(path: Path) -> tuple[Video, tuple[float, float] | None, tuple[float, float]]:
    """The frames, cropped to the ultrasound image if that is marked, their spacing, and the body's size."""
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
    (top, left, bottom, right), spacing = _calibration(header, path)
    video = Video(frames[:, top:bottom, left:right], timestamps, source.cropped((0, top, left)))
    return video, spacing, dicom.body_size(header)


def _calibration(header: Dataset, path: Path) -> tuple[list[int], tuple[float, float] | None]:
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
    is_box = np.asarray(((boxes[:, 0] >= 0) & (boxes[:, 0] < boxes[:, 1])).all(axis=1))
    if is_box.any():
        is_own = is_box & _overlaps_the_largest(boxes, is_box)
        if dicom.frame_count(header) == 1:  # A still is read whole.
            is_own = is_box
        elif (is_own != is_box).any():
            logger.warning("%s: it shows several ultrasound images, and the largest or first is read.", path)
        regions = list(compress(regions, is_own | ~is_box))
        edges = [*boxes[is_own, 0].min(axis=0), *boxes[is_own, 1].max(axis=0) + 1]
    return edges, next(filter(None, map(_spacing, regions)), None) or dicom.pixel_spacing(header)


def _overlaps_the_largest(boxes: np.ndarray, is_box: np.ndarray) -> np.ndarray:
    """A colour box lies on its image. A region beside it is another view, with a calibration of its own."""
    areas = np.prod(boxes[:, 1] - boxes[:, 0], axis=1) * is_box
    largest = boxes[np.argmax(areas >= _SAME_SIZE * areas.max())]
    shared = np.minimum(boxes[:, 1], largest[1]) - np.maximum(boxes[:, 0], largest[0])
    return np.prod(shared.clip(0), axis=1) > areas / 2


def _read_mpeg(path: Path, header: Dataset) -> Video:
    content = read_video_stream(path)
    file_format = format_of(content)
    if is_bare := file_format is None or file_format not in CONTAINERS:
        file_format = "hevc" if "HEVC" in header.file_meta.TransferSyntaxUID.name else "h264"
    video = read_stream(io.BytesIO(content), str(file_format), path)
    if len(video.frames) < dicom.frame_count(header):
        raise damaged(f"{len(video.frames)} of {dicom.frame_count(header)} frames")
    # FFmpeg makes up the times of a stream without a container.
    return video._replace(timestamps=None) if is_bare else video


def _timestamps(header: Dataset, count: int) -> np.ndarray | None:
    """From the element that FrameIncrementPointer names, or else from the first that is usable."""
    named = {keyword_for_tag(int(tag)) for tag in dicom.numbers(header, "FrameIncrementPointer")}
    for keyword in sorted(_TIMING, key=lambda keyword: keyword not in named):
        stated = dicom.numbers(header, keyword)
        if keyword == "FrameTimeVector":
            if len(stated) == count and (stated[1:] > 0).all():
                return np.cumsum([0, *stated[1:]]) / 1000
        elif len(stated) == 1 and stated[0] > 0:
            return np.arange(count) * (1 / stated[0] if keyword.endswith("Rate") else stated[0] / 1000)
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


def read_still(path: Path) -> tuple[np.ndarray, Ornt, tuple[float, float] | None]:
    """A 2D image's upright grey values, the rotation or flip that made them so, and their spacing."""
    header = dicom.read_header(path)
    dicom.require_kind(header, "radiograph")
    check_image_size(header.Rows, header.Columns)
    stored = read_display_frames(path, header, np.float32)[0]
    intent = dicom.words(header, "PresentationIntentType")
    if "FOR PROCESSING" in intent or dicom.sop_class(header).endswith("For Processing"):
        logger.warning(
            "%s: it is raw detector data (FOR PROCESSING), unlike the images that people read. "
            "Export the one marked FOR PRESENTATION.",
            path,
        )
    ornt, spacing = _patient_orientation(header, path), _calibration(header, path)[1]
    if spacing and ornt[0][0] == 1:
        spacing = spacing[::-1]
    return apply_orientation(stored, np.array(ornt)), ornt, spacing


def _patient_orientation(header: Dataset, path: Path) -> Ornt:
    """What puts the head at the top and, in a frontal view, the patient's left on the right."""
    stated = dicom.words(header, "PatientOrientation")
    if len(stated) != 2 or dicom.modality(header) in _OWN_CONVENTIONS:
        return EXIF_ORIENTATIONS[1]
    rightward, downward = (direction[:1] for direction in stated)
    for ornt in _ROTATIONS:
        ends = {
            axis: end if sign > 0 else _OPPOSITE.get(end)
            for (axis, sign), end in zip(ornt, (downward, rightward), strict=True)
        }
        if ends[0] == "F" and ends[1] in ("L", "A", "P"):
            return ornt
        if ends == {0: "F", 1: "R"}:
            logger.warning(
                "%s: its PatientOrientation (%s) says that it is mirrored, so it is flipped back. "
                "Check its side marker.",
                path,
                "\\".join(stated),
            )
            return tuple((axis, -sign if axis == 1 else sign) for axis, sign in ornt)
    return EXIF_ORIENTATIONS[1]
