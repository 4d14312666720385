"""Radiographs and other 2D images, from image files, NIfTI and DICOM."""

import logging
from pathlib import Path

import numpy as np
from monai.data import MetaTensor
from nibabel.orientations import apply_orientation
from pydicom import Dataset

from afpe_monai.data.readers import dicom
from afpe_monai.data.readers.cine import calibration
from afpe_monai.data.readers.display import read_display_frames
from afpe_monai.data.readers.formats import detect_format, unsupported
from afpe_monai.data.readers.grid import SourceGrid, Turn
from afpe_monai.data.readers.guards import check_image_size, reading
from afpe_monai.data.readers.image import as_image
from afpe_monai.data.readers.nifti import read_planes
from afpe_monai.data.readers.pictures import EXIF_TURNS, read_picture
from afpe_monai.data.readers.pixels import to_grey_levels

logger = logging.getLogger(__name__)

_AS_STORED = EXIF_TURNS[1]
_ROTATIONS = [EXIF_TURNS[code] for code in (1, 3, 6, 8)]
_OPPOSITE = dict(zip("LRAPHF", "RLPAFH", strict=True))
_OWN_CONVENTIONS = ("MG", "IO", "PX")  # Mammograms and dental images are not hung like a standing patient.


def read_radiograph(path: Path) -> MetaTensor:
    """Read an upright (1, rows, columns) float32 image in 0..255, in which dense tissue is bright."""
    path = Path(path)
    with reading(path):
        file_format = detect_format(path)
        if file_format == "dicom":
            values, turn, spacing = _read_dicom(path)
        elif file_format == "picture":
            (values, turn), spacing = read_picture(path), None
        elif file_format == "nifti":
            frames, spacing = read_planes(path, "radiograph")
            values, turn = to_grey_levels(frames[0]), _AS_STORED
        else:
            raise unsupported("radiograph")
        source = SourceGrid.turned([values.shape[place] for place, _ in turn], turn)
        affine = np.diag([*(spacing or (1, 1)), 1, 1])
        channels = values[None].astype(np.float32)
        return as_image(channels, affine, path, source, has_spacing=spacing is not None)


def _read_dicom(path: Path) -> tuple[np.ndarray, Turn, tuple[float, float] | None]:
    header = dicom.read_header(path)
    dicom.require_kind(header, "radiograph")
    check_image_size(header.Rows, header.Columns)
    stored = read_display_frames(path, header, np.float32)[0]
    if "FOR PROCESSING" in dicom.words(header, "PresentationIntentType") or dicom.sop_class(header).endswith(
        "For Processing"
    ):
        logger.warning(
            "%s: it is raw detector data (FOR PROCESSING), unlike the images that people read. "
            "Export the one marked FOR PRESENTATION.",
            path,
        )
    turn, spacing = _patient_turn(header, path), calibration(header, path)[1]
    if spacing and turn[0][0] == 1:
        spacing = spacing[::-1]
    return apply_orientation(stored, np.array(turn)), turn, spacing


def _patient_turn(header: Dataset, path: Path) -> Turn:
    """The turn that puts the head at the top and, in a frontal view, the patient's left on the right."""
    stated = dicom.words(header, "PatientOrientation")
    if len(stated) != 2 or dicom.modality(header) in _OWN_CONVENTIONS:
        return _AS_STORED
    rightward, downward = (direction[:1] for direction in stated)
    for turn in _ROTATIONS:
        ends = {
            place: end if sign > 0 else _OPPOSITE.get(end)
            for (place, sign), end in zip(turn, (downward, rightward), strict=True)
        }
        if ends[0] == "F" and ends[1] in ("L", "A", "P"):
            return turn
        if ends == {0: "F", 1: "R"}:
            logger.warning(
                "%s: its PatientOrientation (%s) says that it is mirrored, so it is flipped back. "
                "Check its side marker.",
                path,
                "\\".join(stated),
            )
            return tuple((place, -sign if place == 1 else sign) for place, sign in turn)
    return _AS_STORED
