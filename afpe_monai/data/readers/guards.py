"""Limits on an input's size, and the errors and warnings of reading."""

import logging
import math
import threading
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)

MAX_PIXELS = 8192 * 8192
MAX_VOXELS = 1024**3
MAX_CHANNELS = 256
MAX_FRAMES = 20_000
MAX_VIDEO_PIXELS = 2 * 1024**3
MAX_INFLATED_BYTES = 1024**3
MAX_PADDING = 2**26
_NAMED_FILES = 3
_given: set[str] = set()


class _Quiet:
    """Silences libraries while any thread reads. Overlapping `catch_warnings` would undo each other."""

    def __init__(self) -> None:
        self._lock, self._readers, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._readers += 1
            if self._readers == 1:
                self._undo.enter_context(warnings.catch_warnings(action="ignore"))
                for logger in map(logging.getLogger, ("pydicom", "highdicom", "nibabel.global", "PIL")):
                    self._undo.callback(logger.setLevel, logger.level)
                    logger.setLevel(logging.CRITICAL + 1)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers:
                self._undo.close()


_quiet = _Quiet()


@contextmanager
def reading(name: Path | str) -> Iterator[None]:
    """Raise whatever fails while a file is read as an `InputError` of one line that starts with `name`.

    A decoder may raise any type on a damaged file, so none is singled out but a missing library.
    The original error is the `__cause__`.
    """
    try:
        with _quiet:
            yield
    except ImportError:
        raise
    except Exception as error:
        raise InputError(f"{name}: {' '.join(_cause(error).split())}") from error


@contextmanager
def reading_again() -> Iterator[None]:
    """Keep back the readers' warnings in this thread, which the first reading of a file has given."""
    thread, names = threading.get_ident(), list(logging.root.manager.loggerDict)

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with ExitStack() as undo:
        for own in (logging.getLogger(name) for name in names if name.startswith(str(__package__))):
            own.addFilter(is_of_another_thread)
            undo.callback(own.removeFilter, is_of_another_thread)
        yield


def _cause(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, MemoryError):
        return "there is not enough memory to read it. Crop it, or free some memory."
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return "no such file or folder."
    if isinstance(error, PermissionError):
        return "no permission to read it."
    detail = f"{type(error).__name__}: {getattr(error, 'strerror', None) or error}"[:200].rstrip(".: ")
    return f"{damaged(detail)} If other programs open it, please report this."


def damaged(detail: str) -> InputError:
    return InputError(f"the file is damaged or cut short ({detail}). Copy or export it again.")


def format_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def check_image_size(rows: int, columns: int) -> None:
    _check_size((rows, columns), MAX_PIXELS, "pixels")


def check_volume_size(shape: Sequence[int], channels: int = 1) -> None:
    if channels > MAX_CHANNELS:
        raise InputError(
            f"its {channels:,} volumes are over the limit of {MAX_CHANNELS}. Save those you need."
        )
    _check_size(shape if channels == 1 else (*shape, channels), MAX_VOXELS, "voxels")


def check_video_size(frames: int, rows: int, columns: int) -> None:
    check_image_size(rows, columns)
    limit = min(MAX_FRAMES, MAX_VIDEO_PIXELS // (rows * columns))
    if frames > limit:
        raise InputError(
            f"it is over the limit of {limit:,} frames of {rows} x {columns} pixels. Shorten or shrink it."
        )


def check_inflated_size(stream: BinaryIO) -> None:
    """Count the bytes that a raw deflate stream unpacks to, without keeping them."""
    inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while not inflater.eof and (packed := stream.read(2**14)):
        size += len(inflater.decompress(packed))
        if size > MAX_INFLATED_BYTES:
            raise InputError(
                f"it unpacks to over the limit of {MAX_INFLATED_BYTES:,} bytes. Export it uncompressed."
            )


def check_compressed_voxels(stream: BinaryIO, expected: int) -> None:
    """Unpack zlib or gzip data, without keeping it, until `expected` bytes have passed their checksum."""
    size, packed = 0, b""
    while size < expected:  # A gzip file may have several members.
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
        while not inflater.eof:
            if not (packed := packed or stream.read(2**14)):
                raise damaged(f"its compressed voxels break off after {size:,} of {expected:,} bytes")
            size += len(inflater.decompress(packed))
            if size > expected + MAX_PADDING:
                raise damaged("it holds far more voxels than its header states")
            packed = inflater.unused_data


def _check_size(shape: Sequence[int], limit: int, unit: str) -> None:
    if min(shape) < 1:
        raise InputError(f"it is empty or damaged: its size is {format_shape(shape)} {unit}.")
    if math.prod(map(int, shape)) > limit:
        raise InputError(f"{format_shape(shape)} {unit} are over the limit of {limit:,}. Crop or shrink it.")


def check_real(dtype: np.dtype) -> None:
    if dtype.kind not in "biuf":
        raise InputError(f"its values are of type {dtype}, not real numbers. Save one number per voxel.")


def warn_once(message: str, *values: object) -> None:
    """Log `message`, unless this process has done so already, with whatever values."""
    if message not in _given:
        _given.add(message)
        logger.warning(message, *values)


def name_a_few(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED_FILES]) + ", and more" * (len(names) > _NAMED_FILES)
