"""DICOM: here one file's header and what kind of input it is, and in the modules its pixels and series."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.filereader import read_dataset, read_preamble
from pydicom.multival import MultiValue

from afpe_monai.data.readers.formats import Kind, detect_format, not_a_scan
from afpe_monai.data.readers.guards import MAX_INFLATED_BYTES, check_inflated_size, damaged
from afpe_monai.errors import InputError

_RADIOGRAPHY = {"CR", "DX", "MG", "RG", "IO", "PX", "XA", "RF", "DR"}
_ULTRASOUND = {"US", "IVUS"}
_TOMOGRAPHY = {"CT", "MR", "PT", "NM"}
_UNSPECIFIC = {"", "OT", "SC"}
_SCREENSHOT = re.compile(r"SCREEN[ _]?(SAVE|SHOT)|DOSE[ _]?(INFO|REPORT)|SUMMARY|CT_SOM\d+ PROT")
_BEST_DEFLATE_RATIO = 1032


def read_header(path: Path) -> Dataset:
    if detect_format(path) != "dicom":
        raise damaged("no DICOM header")
    if path.stat().st_size * _BEST_DEFLATE_RATIO > MAX_INFLATED_BYTES:
        _check_if_deflated(path)
    header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
    if "Rows" not in header and _promises_image(header):  # pydicom stops quietly where a header is cut.
        raise damaged("the DICOM header describes no image")
    if "Rows" in header and frame_count(header) < 1:
        raise damaged("NumberOfFrames is negative")
    return header


def _check_if_deflated(path: Path) -> None:
    """pydicom unpacks all of a deflated file to reach its header."""
    with path.open("rb") as stream:
        read_preamble(stream, force=True)
        file_meta = read_dataset(stream, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)
        if file_meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
            check_inflated_size(stream)


def _promises_image(header: Dataset) -> bool:
    name = sop_class(header)
    if name[:1].isalpha():
        return "Image Storage" in name or "Segmentation Storage" in name.removeprefix("Surface Segmentation")
    # Vendors' private classes hold raw data under an image's modality.
    return not name or "Modality" not in header


def sop_class(header: Dataset) -> str:
    """The name of the file's SOP class, or its number where that is private."""
    return uid.UID(
        str(header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID") or "")
    ).name


def modality(header: Dataset) -> str:
    return str(header.get("Modality") or "").upper()


def frame_count(header: Dataset) -> int:
    return int(header.get("NumberOfFrames") or 1)


def kind_of(header: Dataset) -> Kind | None:
    """What the file can be read as. `None` for reports, localizers and the like."""
    if "Rows" not in header or is_localizer_or_screenshot(header):
        return None
    source = modality(header)
    if source in _TOMOGRAPHY or (source in _UNSPECIFIC and _has_position(header)):
        return "volume"
    if source in _RADIOGRAPHY | _ULTRASOUND | _UNSPECIFIC:
        return "radiograph" if frame_count(header) == 1 else "video"
    return None


def is_localizer_or_screenshot(header: Dataset) -> bool:
    """Whether its header marks it as a localizer, or as a screenshot such as a scanner's dose summary."""
    image_type = words(header, "ImageType")
    if "LOCALIZER" in image_type:
        return True
    if "Rows" not in header or modality(header) not in _TOMOGRAPHY | _UNSPECIFIC:
        return False
    is_still, is_capture = frame_count(header) == 1, "Secondary Capture" in sop_class(header)
    if is_still and any(map(_SCREENSHOT.search, image_type)):
        return True
    is_display_image = header.SamplesPerPixel > 1 or not _has_position(header)
    return (
        modality(header) in _TOMOGRAPHY
        and is_display_image
        and (is_capture or (is_still and "SECONDARY" in image_type))
    )


def _has_position(header: Dataset) -> bool:
    return bool(header.get("ImagePositionPatient") or header.get("PerFrameFunctionalGroupsSequence"))


def is_segmentation(header: Dataset) -> bool:
    return modality(header) == "RTSTRUCT" or (modality(header) == "SEG" and "Rows" in header)


def require_kind(header: Dataset, kind: Kind) -> None:
    if (found := kind_of(header)) == kind:
        return
    if is_segmentation(header):
        raise not_a_scan()
    if is_localizer_or_screenshot(header):
        raise InputError(
            f"this DICOM file is a localizer or a screenshot, not a {kind}. Choose another file."
        )
    frames = frame_count(header) if "Rows" in header else 0
    content = f"modality {modality(header) or 'not stated'}, {frames} frame{'s' * (frames != 1)}"
    hint = f"Use a bundle that reads a {found}." if found else "Choose another file."
    raise InputError(f"this DICOM file ({content}) is not a {kind}. {hint}")


def numbers(dataset: Dataset, keyword: str) -> np.ndarray:
    """The values of a numeric element; none if it is absent, blank or not a finite number."""
    try:
        value = dataset.get(keyword)
        values = np.array(list(value) if isinstance(value, MultiValue | list) else [value], dtype=np.float64)
    except (TypeError, ValueError):
        return np.empty(0)
    return values if np.isfinite(values).all() else np.empty(0)


def number(dataset: Dataset, keyword: str) -> float | None:
    values = numbers(dataset, keyword)
    return float(values[0]) if len(values) == 1 else None


def words(dataset: Dataset, keyword: str) -> list[str]:
    """The values of a coded element, in capitals."""
    value = dataset.get(keyword) or ()
    return [
        str(word).strip().upper() for word in (value if isinstance(value, MultiValue | tuple) else [value])
    ]


def items(dataset: Dataset, keyword: str) -> Sequence[Dataset]:
    """The items of a sequence; none if it is absent."""
    return dataset.get(keyword) or ()


def section(header: Dataset, frame: int, keyword: str) -> Dataset:
    """Where a frame's attributes stand: in a functional group of an enhanced file, else in the header."""
    for name, index in (("PerFrameFunctionalGroupsSequence", frame), ("SharedFunctionalGroupsSequence", 0)):
        if index < len(groups := items(header, name)) and (found := items(groups[index], keyword)):
            return found[0]
    return header


def trigger_time(header: Dataset, frame: int) -> float | None:
    """The seconds from the ECG's R wave to a frame of an MR image."""
    cardiac = section(header, frame, "CardiacSynchronizationSequence")
    stated = (number(cardiac, keyword) for keyword in ("TriggerTime", "NominalCardiacTriggerDelayTime"))
    return next((ms / 1000 for ms in stated if ms is not None), None) if modality(header) == "MR" else None


def body_size(header: Dataset) -> tuple[float, float]:
    """The patient's height and weight as they were typed, which should be in m and kg. NaN if unstated."""
    return number(header, "PatientSize") or np.nan, number(header, "PatientWeight") or np.nan


def pixel_spacing(dataset: Dataset) -> tuple[float, float] | None:
    """Millimetres between rows and between columns."""
    for keyword in ("PixelSpacing", "ImagerPixelSpacing"):
        spacing = numbers(dataset, keyword)
        if len(spacing) == 2 and (spacing > 0).all():
            return spacing[0], spacing[1]
    return None
