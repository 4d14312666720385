"""A DICOM file's pixels: as stored, as measured values, and as the grey that a viewer shows."""

import io
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image, JpegImagePlugin
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import apply_color_lut, convert_color_space, get_decoder, iter_pixels, pixel_array

from afpe_monai.data.readers import native
from afpe_monai.data.readers.dicom import frame_count, items, number, numbers
from afpe_monai.data.readers.guards import damaged
from afpe_monai.data.readers.pixels import check_finite, luma, stretch
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)

# pydicom's plugins, best first. Left to itself it prefers GDCM, which may abort on a damaged file.
_SAFE_PLUGINS = ("pydicom", "pillow")
_NATIVE_PLUGINS = ("pyjpegls", "gdcm", "pylibjpeg")
_NEUTRAL_CHROMA = 128
_CHROMA_NOISE = 2


def read_frames(path: Path) -> Iterator[np.ndarray]:
    """Yield each frame as stored, but with YBR turned into RGB. Check the size from the header first."""
    dataset = _read_dataset(path)
    frames = _decode_frames(path, dataset)
    for index in range(frame_count(dataset)):
        if (frame := next(frames, None)) is None:
            raise damaged(f"{index} of {frame_count(dataset)} frames")
        if frame.shape[:2] != (dataset.Rows, dataset.Columns):
            raise damaged("a frame is not of the size that the header states")
        yield frame


def read_video_stream(path: Path) -> bytes:
    """The MPEG-2, H.264 or HEVC stream that stands for all frames."""
    return b"".join(generate_frames(_read_dataset(path).PixelData, number_of_frames=1))


def _read_dataset(path: Path) -> Dataset:
    dataset = pydicom.dcmread(path, force=True)
    if not dataset.file_meta.get("TransferSyntaxUID"):
        implicit = dataset.original_encoding[0]
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        )
    if not any(dataset.get(f"{prefix}PixelData") for prefix in ("", "Float", "DoubleFloat")):
        raise damaged("no complete pixel data")
    return dataset


def _decode_frames(path: Path, dataset: Dataset) -> Iterator[np.ndarray]:
    plugin = _choose_plugin(dataset)
    if plugin in _NATIVE_PLUGINS:
        return iter(native.call(native.decode_dicom, str(path.absolute()), plugin))
    is_rgb = _settle_jpeg_colours(dataset)
    if frame_count(dataset) == 1:
        # Only `pixel_array` copes with JPEG 2000 whose sign differs from the header's, as some CT has it.
        return iter([pixel_array(dataset, index=0, decoding_plugin=plugin, raw=is_rgb)])
    if dataset.BitsAllocated == 1 and dataset.Rows * dataset.Columns % 8:
        return iter(pixel_array(dataset))  # `iter_pixels` takes each frame to start at a whole byte.
    return iter_pixels(dataset, decoding_plugin=plugin, raw=is_rgb)


def _choose_plugin(dataset: Dataset) -> str:
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        plugins = set(get_decoder(syntax).available_plugins)
    except NotImplementedError:
        raise InputError(f"its compression ({syntax.name}) cannot be read. Export it uncompressed.") from None
    if not syntax.is_compressed:
        return ""
    is_deep = (dataset.get("BitsStored") or 0) > 8
    if is_deep and syntax == uid.JPEGExtended12Bit:
        plugins -= {"pillow", "gdcm"}  # They offer this syntax, but decode only 8 bits.
    if is_deep and dataset.SamplesPerPixel > 1:
        plugins -= {"pillow"}
    for plugin in _SAFE_PLUGINS + _NATIVE_PLUGINS:
        if plugin in plugins:
            return plugin
    package = "python-gdcm"
    if syntax == uid.JPEGExtended12Bit:
        package = "pylibjpeg pylibjpeg-libjpeg (the second is under GPL-3)"
    elif syntax in uid.JPEG2000TransferSyntaxes:
        package = "pylibjpeg pylibjpeg-openjpeg"
    raise InputError(
        f"its compression ({syntax.name}) needs an optional decoder. "
        f"Export it uncompressed, or run: pip install {package}"
    )


def _settle_jpeg_colours(dataset: Dataset) -> bool:
    """Let a JPEG stream overrule the header's colour space. True if Pillow will give RGB by itself."""
    if dataset.SamplesPerPixel != 3 or dataset.file_meta.TransferSyntaxUID not in uid.JPEGTransferSyntaxes:
        return False
    first = next(generate_frames(dataset.PixelData, number_of_frames=frame_count(dataset)), b"")
    image = Image.open(io.BytesIO(first), formats=["JPEG"])
    if "adobe_transform" in image.info:
        return True
    if JpegImagePlugin.get_sampling(image) > 0:  # Only chroma is ever subsampled.
        dataset.PhotometricInterpretation = "YBR_FULL_422"
    return False


def rescale(stored: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Apply the modality's table, or slope and intercept. Return `stored` itself if nothing changes."""
    if tables := items(dataset, "ModalityLUTSequence"):
        return _look_up(stored, *_read_table(tables[0]))
    slope, intercept = number(dataset, "RescaleSlope") or 1, number(dataset, "RescaleIntercept") or 0
    for keyword in ("RescaleSlope", "RescaleIntercept"):
        if dataset.get(keyword) and number(dataset, keyword) is None:
            raise damaged(f"{keyword} is not a number")
    return stored if (slope, intercept) == (1, 0) else stored.astype(np.float64) * slope + intercept


def read_display_frames(path: Path, header: Dataset, dtype: type[np.uint8 | np.float32]) -> np.ndarray:
    """(frames, rows, columns) in 0..255, as a viewer shows them."""
    frames = np.stack(
        [_to_grey(frame, header) for frame in _in_true_colours(read_frames(path), header, path)]
    )
    rounding = 0.5 if dtype is np.uint8 else 0
    if frames.dtype not in (np.uint8, np.uint16):
        return (_display(frames, header, path) + rounding).astype(dtype)
    # Map each level in use once, so that a long cine is never held as floats.
    table = np.zeros(2**16, dtype)
    table[frames] = 1
    levels = np.flatnonzero(table).astype(frames.dtype)
    table[levels] = _display(levels, header, path) + rounding
    return table[frames]


def _in_true_colours(frames: Iterable[np.ndarray], header: Dataset, path: Path) -> Iterator[np.ndarray]:
    """Convert YCbCr that the header calls RGB. A grey scan gives it away: two channels stay at 128."""
    mislabelled = None
    for frame in frames:
        if mislabelled is None:
            mislabelled = header.PhotometricInterpretation == "RGB" and _looks_like_ycbcr(frame)
            if mislabelled:
                logger.warning("%s: its header says RGB, but its pixels are YCbCr and are read so.", path)
        yield convert_color_space(frame, "YBR_FULL", "RGB") if mislabelled else frame


def _looks_like_ycbcr(frame: np.ndarray) -> bool:
    if frame.ndim != 3 or frame.dtype != np.uint8:
        return False
    neutral = np.abs(frame.astype(np.int16) - _NEUTRAL_CHROMA) <= _CHROMA_NOISE
    return bool((neutral[..., 1] & neutral[..., 2] & ~neutral[..., 0]).mean() > 0.5)


def _to_grey(frame: np.ndarray, header: Dataset) -> np.ndarray:
    if header.PhotometricInterpretation == "PALETTE COLOR":
        if frame.dtype.kind != "u" or header.BitsStored > 16:
            raise damaged("its pixels are no indices into its palette")
        palette = apply_color_lut(np.arange(2**header.BitsStored), header)
        # 16-bit entries carry the colour in the high byte, unless 8-bit ones were merely padded.
        colours = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)
        frame = colours.take(frame, axis=0, mode="clip")
    if frame.ndim == 2:
        return frame
    return luma(frame).round().astype(frame.dtype)


def _display(stored: np.ndarray, header: Dataset, path: Path) -> np.ndarray:
    if not header.PhotometricInterpretation.startswith("MONOCHROME"):
        return _invert_if_negative(stored if stored.dtype == np.uint8 else stretch(stored), header)
    check_finite(stored)
    shown = np.zeros(stored.shape)
    if (inside := ~_is_padding(stored, header)).any():
        shown[inside] = _invert_if_negative(_scale(rescale(stored[inside], header), header, path), header)
    return shown


def _is_padding(stored: np.ndarray, header: Dataset) -> np.ndarray:
    limits = [*numbers(header, "PixelPaddingValue"), *numbers(header, "PixelPaddingRangeLimit")]
    if not limits or stored.dtype.kind == "f":
        return np.zeros(stored.shape, bool)
    bounds = np.array(limits, np.int64)
    if stored.itemsize == 2:
        bounds = bounds.astype(stored.dtype)  # Writers mix up the signed and the unsigned form.
    return (bounds.min() <= stored) & (stored <= bounds.max())


def _scale(values: np.ndarray, header: Dataset, path: Path) -> np.ndarray:
    check_finite(values)
    windowed = _apply_window(values, header)
    if windowed is not None and np.ptp(windowed) == 0 and values.min() < values.max():
        logger.warning("%s: its window hides the whole image, so it is ignored.", path)
    elif windowed is not None:
        return windowed
    return values if values.dtype == np.uint8 else stretch(values)


def _invert_if_negative(values: np.ndarray, header: Dataset) -> np.ndarray:
    # Digital radiographs state both, and mean one inversion.
    if header.PhotometricInterpretation == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE":
        return 255 - values
    return values


def _apply_window(values: np.ndarray, header: Dataset) -> np.ndarray | None:
    """The file's first VOI table or window (PS3.3 C.11.2), onto 0..255. `None` if it has no usable one."""
    if (tables := items(header, "VOILUTSequence")) and tables[0].get("LUTData"):
        entries, first = _read_table(tables[0])
        # The bits in use, not those declared: tables of 12 bits are often declared as 16.
        white = 2 ** max(int(entries.max()).bit_length(), 1) - 1
        return _look_up(values, entries, first) / white * 255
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


def _read_table(table: Dataset) -> tuple[np.ndarray, int]:
    """A table's entries, and the value that the first is for. pydicom's look-up overflows at 8 bits."""
    (count, first, bits), content = numbers(table, "LUTDescriptor").astype(int), table.get("LUTData")
    count = count % 2**16 or 2**16
    if isinstance(content, bytes):
        order = ">" if table.original_encoding[1] is False else "<"
        entries = np.frombuffer(content, f"{order}u2", len(content) // 2).astype("<u2")
    else:
        entries = numbers(table, "LUTData").astype(np.int64).astype("<u2")
    if bits == 8 and len(entries) < count:  # Packed: two entries to a word.
        entries = entries.view(np.uint8)
    if len(entries) < count:
        raise damaged(f"a look-up table has {len(entries)} of {count} entries")
    return entries[:count].astype(np.uint8 if bits == 8 and entries.max() < 256 else np.uint16), first


def _look_up(values: np.ndarray, entries: np.ndarray, first: int) -> np.ndarray:
    return entries.take(np.rint(values.astype(np.float64) - first).astype(np.intp), mode="clip")
