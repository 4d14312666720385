"""The pixels of a DICOM file, as it stores them."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image, JpegImagePlugin
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import get_decoder, iter_pixels, pixel_array

from afpe_monai.data.readers import native, native_worker
from afpe_monai.data.readers.dicom import frame_count
from afpe_monai.data.readers.guards import damaged
from afpe_monai.errors import InputError

# pydicom's plugins, best first. Left to itself it prefers GDCM, which may abort on a damaged file.
_SAFE_PLUGINS = ("pydicom", "pillow")
_NATIVE_PLUGINS = ("pyjpegls", "gdcm", "pylibjpeg")


def read_frames(path: Path) -> Iterator[np.ndarray]:
    """Yield each frame as stored, but with YBR turned into RGB. Check the size from the header first."""
    dataset = _read_dataset(path)
    frames = _decode(path, dataset)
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


def _decode(path: Path, dataset: Dataset) -> Iterator[np.ndarray]:
    plugin = _choose_plugin(dataset)
    if plugin in _NATIVE_PLUGINS:
        return iter(native.call(native_worker.decode_dicom, str(path.absolute()), plugin))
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
    picture = Image.open(io.BytesIO(first), formats=["JPEG"])
    if "adobe_transform" in picture.info:
        return True
    if JpegImagePlugin.get_sampling(picture) > 0:  # Only chroma is ever subsampled.
        dataset.PhotometricInterpretation = "YBR_FULL_422"
    return False
