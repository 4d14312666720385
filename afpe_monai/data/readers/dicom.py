"""One DICOM file: its header, what kind of input it is, and its frames."""

import logging
from collections.abc import Iterator
from pathlib import Path
from types import UnionType

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.filereader import read_dataset, read_preamble
from pydicom.multival import MultiValue
from pydicom.pixels import apply_color_lut, apply_modality_lut, get_decoder, iter_pixels, pixel_array
from pydicom.pixels.processing import apply_voi

from afpe_monai.data.readers.formats import Kind, detect_format
from afpe_monai.data.readers.guards import MAX_INFLATED_BYTES, check_inflated_size, damaged
from afpe_monai.data.readers.pixels import check_finite, luma, stretch
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)

# pydicom logs a decoder's traceback before it raises the same cause, which we report in one line.
logging.getLogger("pydicom.pixels.decoders.base").addFilter(lambda record: not record.exc_info)

_RADIOGRAPHY = {"CR", "DX", "MG", "RG", "IO", "PX", "XA", "RF", "DR"}
_TOMOGRAPHY = {"CT", "MR", "PT", "NM"}
_UNSPECIFIC = {"", "OT", "SC"}
_BEST_DEFLATE_RATIO = 1032
_IMAGE_ELEMENTS: dict[str, type | UnionType] = {
    "Rows": int,
    "Columns": int,
    "NumberOfFrames": int | None,
    "PhotometricInterpretation": str,
    "ImageType": MultiValue | str | None,
    "RescaleSlope": float | None,
    "RescaleIntercept": float | None,
}


def read_header(path: Path) -> Dataset:
    if detect_format(path) != "dicom":
        raise damaged("no DICOM header")
    if path.stat().st_size * _BEST_DEFLATE_RATIO > MAX_INFLATED_BYTES:
        _check_if_deflated(path)
    header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
    if "Rows" not in header and _promises_image(header):  # pydicom stops quietly where a header is cut.
        raise damaged("the DICOM header describes no image")
    _check_types(header)
    return header


def _check_types(header: Dataset) -> None:
    """Damage can turn an element into bytes, a list or nothing, which pydicom passes on."""
    for keyword, expected in (_IMAGE_ELEMENTS if "Rows" in header else {}).items():
        if not isinstance(header.get(keyword), expected):
            raise damaged(f"{keyword} cannot be read")


def _check_if_deflated(path: Path) -> None:
    """pydicom unpacks all of a deflated file to reach its header."""
    with path.open("rb") as stream:
        read_preamble(stream, force=True)
        file_meta = read_dataset(stream, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)
        if file_meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
            check_inflated_size(stream)


def _promises_image(header: Dataset) -> bool:
    sop_class = _sop_class(header)
    if sop_class[:1].isalpha():
        return "Image Storage" in sop_class
    # Vendors' private classes hold raw data under an image's modality.
    return not sop_class or "Modality" not in header


def _sop_class(header: Dataset) -> str:
    """The name of the file's SOP class, or its number where that is private."""
    return uid.UID(
        str(header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID") or "")
    ).name


def modality(header: Dataset) -> str:
    return str(header.get("Modality") or "").upper()


def frame_count(header: Dataset) -> int:
    return int(header.get("NumberOfFrames") or 1)


def kind_of(header: Dataset) -> Kind | None:
    """What the file can be read as. `None` for reports, localizers, ultrasound stills and the like."""
    if "Rows" not in header or "LOCALIZER" in (header.get("ImageType") or ()):
        return None
    source = modality(header)
    placed = bool(header.get("ImagePositionPatient") or header.get("PerFrameFunctionalGroupsSequence"))
    if source in _TOMOGRAPHY:
        return "volume" if placed or "Secondary Capture" not in _sop_class(header) else None
    if source in _UNSPECIFIC and placed:
        return "volume"
    if source in _RADIOGRAPHY | _UNSPECIFIC:
        return "radiograph" if frame_count(header) == 1 else "video"
    return "video" if source in ("US", "IVUS") and frame_count(header) > 1 else None


def require_kind(header: Dataset, kind: Kind) -> None:
    if (found := kind_of(header)) == kind:
        return
    frames = frame_count(header) if "Rows" in header else 0
    content = f"modality {modality(header) or 'not stated'}, {frames} frame{'s' * (frames != 1)}"
    mend = f"Use a bundle that reads a {found}." if found else "Choose another file."
    raise InputError(f"this DICOM file ({content}) is not a {kind}. {mend}")


def numbers(dataset: Dataset, keyword: str) -> np.ndarray:
    """The values of a numeric element; none if it is absent, blank or not a finite number."""
    try:
        value = dataset.get(keyword)
        values = np.array(list(value) if isinstance(value, MultiValue | list) else [value], dtype=np.float64)
    except (TypeError, ValueError):
        return np.empty(0)
    return values if np.isfinite(values).all() else np.empty(0)


def pixel_spacing(dataset: Dataset) -> tuple[float, float] | None:
    """Millimetres between rows and between columns."""
    for keyword in ("PixelSpacing", "ImagerPixelSpacing"):
        spacing = numbers(dataset, keyword)
        if len(spacing) == 2 and (spacing > 0).all():
            return spacing[0], spacing[1]
    return None


def read_frames(path: Path) -> Iterator[np.ndarray]:
    """Yield each frame as stored, but with YBR turned into RGB. Check the size from the header first."""
    dataset = pydicom.dcmread(path, force=True)
    if not dataset.file_meta.get("TransferSyntaxUID"):
        implicit = dataset.original_encoding[0]
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        )
    if not any(f"{prefix}PixelData" in dataset for prefix in ("", "Float", "DoubleFloat")):
        raise damaged("no complete pixel data")
    _check_decoder(dataset)
    # Only `pixel_array` copes with JPEG 2000 whose sign differs from the header's, as some CT has it.
    frames = iter_pixels(dataset) if frame_count(dataset) > 1 else iter([pixel_array(dataset, index=0)])
    for index in range(frame_count(dataset)):
        if (frame := next(frames, None)) is None:
            raise damaged(f"{index} of {frame_count(dataset)} frames")
        yield frame


def _check_decoder(dataset: Dataset) -> None:
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        plugins = set(get_decoder(syntax).available_plugins)
    except NotImplementedError:
        raise InputError(f"its compression ({syntax.name}) cannot be read. Export it uncompressed.") from None
    if syntax == uid.JPEGExtended12Bit and dataset.BitsStored > 8:
        plugins.discard("pillow")  # Pillow offers this syntax, but decodes only 8 bits.
    if syntax.is_compressed and not plugins:
        package = "pylibjpeg pylibjpeg-libjpeg (the second is under GPL-3)"
        if syntax in uid.JPEGLSTransferSyntaxes:
            package = "pyjpegls"
        elif syntax in uid.JPEG2000TransferSyntaxes:
            package = "pylibjpeg pylibjpeg-openjpeg"
        raise InputError(
            f"its compression ({syntax.name}) needs an optional decoder. "
            f"Export it uncompressed, or run: pip install {package}"
        )


def rescale(stored: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Apply the modality's table, or slope and intercept. Return `stored` itself if nothing changes."""
    if dataset.get("ModalityLUTSequence"):
        return apply_modality_lut(stored, dataset)
    slope, intercept = float(dataset.get("RescaleSlope") or 1), float(dataset.get("RescaleIntercept") or 0)
    return stored if (slope, intercept) == (1, 0) else stored.astype(np.float64) * slope + intercept


def read_display_frames(path: Path, header: Dataset, dtype: type[np.uint8 | np.float32]) -> np.ndarray:
    """(frames, rows, columns) in 0..255, as a viewer shows them."""
    frames = np.stack([_to_grey(frame, header) for frame in read_frames(path)])
    rounding = 0.5 if dtype is np.uint8 else 0
    if frames.dtype not in (np.uint8, np.uint16):
        return (_display(frames, header, path) + rounding).astype(dtype)
    # Map each level in use once, so that a long cine is never held as floats.
    table = np.zeros(2**16, dtype)
    table[frames] = 1
    levels = np.flatnonzero(table).astype(frames.dtype)
    table[levels] = _display(levels, header, path) + rounding
    return table[frames]


def _display(values: np.ndarray, header: Dataset, path: Path) -> np.ndarray:
    if header.PhotometricInterpretation.startswith("MONOCHROME"):
        check_finite(values)
        values = rescale(values, header)
        windowed = _apply_window(values, header)
        if windowed is not None and np.ptp(windowed) == 0 and values.min() < values.max():
            logger.warning("%s: its window hides the whole image, so it is ignored.", path)
        elif windowed is not None:
            return _invert_if_negative(windowed, header)
    return _invert_if_negative(values if values.dtype == np.uint8 else stretch(values), header)


def _invert_if_negative(values: np.ndarray, header: Dataset) -> np.ndarray:
    # Digital radiographs state both, and mean one inversion.
    if header.PhotometricInterpretation == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE":
        return 255 - values
    return values


def _to_grey(frame: np.ndarray, header: Dataset) -> np.ndarray:
    if header.PhotometricInterpretation == "PALETTE COLOR":
        palette = apply_color_lut(np.arange(2**header.BitsStored), header)
        # 16-bit entries carry the colour in the high byte, unless 8-bit ones were merely padded.
        frame = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)[frame]
    if frame.ndim == 2:
        return frame
    return luma(frame).round().astype(frame.dtype)


def _apply_window(values: np.ndarray, header: Dataset) -> np.ndarray | None:
    """The file's first VOI table or window (PS3.3 C.11.2), onto 0..255. `None` if it has no usable one."""
    if (tables := header.get("VOILUTSequence")) and tables[0].get("LUTData"):
        looked_up = apply_voi(np.rint(values).astype(np.int64), header)
        return np.clip(looked_up / (2 ** tables[0].LUTDescriptor[2] - 1), 0, 1) * 255
    centres, widths = numbers(header, "WindowCenter"), numbers(header, "WindowWidth")
    if not (len(centres) and len(widths)):
        return None
    centre, width = centres[0], widths[0]
    function = header.get("VOILUTFunction") or "LINEAR"
    if function == "LINEAR":
        centre, width = centre - 0.5, width - 1
    if width <= 0:
        return None
    if function == "SIGMOID":
        return (np.tanh(2 * (values - centre) / width) + 1) * 127.5
    return np.clip((values - centre) * 255 / width + 127.5, 0, 255)
