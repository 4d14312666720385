"""The voxels that one of nibabel's headers describes.

`nibabel.load` mends a header without a word (a spacing of 0 becomes 1) and stops reading before gzip's
checksum, so the readers use nibabel's header classes on a stream of their own.
"""

import gzip
import math
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np

from afpe_monai.data.readers.guards import MAX_PADDING, check_volume_size, damaged, format_shape
from afpe_monai.errors import InputError


@contextmanager
def _unzipped(path: Path) -> Iterator[BufferedIOBase]:
    with path.open("rb") as file:
        # Bare voxels may start with gzip's two bytes, so the third counts too, and an .img's name.
        is_zipped = file.peek(3).startswith(b"\x1f\x8b\x08") and path.suffix.lower() != ".img"
        yield gzip.GzipFile(fileobj=file) if is_zipped else file


def read_start(path: Path, size: int) -> bytes:
    with _unzipped(path) as stream:
        return stream.read(size)


def read_voxels(path: Path, header: Any, offset: float, may_be_flat: bool = False) -> np.ndarray:
    """(channels, i, j, k), rescaled. The volumes of all further axes are channels, in stored order."""
    shape, dtype = tuple(map(int, header.get_data_shape())), header.get_data_dtype()
    if may_be_flat:
        shape = (*shape[:2], math.prod(shape[2:]))
    if len(shape) < 3:
        raise InputError(f"it holds a flat image of {format_shape(shape)}, where a 3D volume is needed.")
    if not 0 <= offset < 2**32 or not dtype.itemsize:
        raise damaged("its header does not say where its voxels are, or of what type")
    check_volume_size(shape[:3], math.prod(shape[3:]))
    size = math.prod(shape) * dtype.itemsize
    with _unzipped(path) as stream:
        stream.seek(int(offset))
        content = stream.read(size)
        if len(content) < size:
            raise damaged(f"{len(content):,} of {size:,} bytes of voxels")
        stream.read(MAX_PADDING)  # gzip compares its checksum on reaching the end.
    values = np.moveaxis(np.frombuffer(content, dtype).reshape((*shape[:3], -1), order="F"), -1, 0)
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept or 0) != (1, 0) and dtype.kind in "iuf":
        return values.astype(np.float32) * np.float32(slope) + np.float32(intercept or 0)
    return values
