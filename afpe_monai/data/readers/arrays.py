"""NumPy's .npy and .npz files that hold one volume."""

import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from afpe_monai.data.readers.guards import check_volume_size, format_shape
from afpe_monai.errors import InputError

_LISTED_ARRAYS = 6


def volume_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """`shape` without its spare axes of length 1 at either end, if that is one volume within the limit."""
    axes = tuple(shape)
    while len(axes) > 3 and 1 in (axes[0], axes[-1]):
        axes = axes[1:] if axes[0] == 1 else axes[:-1]
    if len(axes) > 3:
        raise InputError(f"it holds many volumes or channels ({format_shape(shape)}). Save each on its own.")
    if len(axes) < 3:
        raise InputError(f"it holds an array of shape {tuple(shape)}, where a 3D volume is needed.")
    check_volume_size(axes)
    return axes


def check_real(dtype: np.dtype) -> None:
    if dtype.kind not in "biuf":
        raise InputError(f"its values are of type {dtype}, not real numbers. Save one number per voxel.")


def read_npy(path: Path) -> np.ndarray:
    with path.open("rb") as stream:
        return _read_volume(stream)


def read_npz(path: Path) -> np.ndarray:
    """The archive's only array of three or more axes; labels and the like may stand beside it."""
    with zipfile.ZipFile(path) as archive:
        shapes = {}
        for name in archive.namelist():
            if name.endswith(".npy"):
                with archive.open(name) as stream:
                    shapes[name] = _read_header(stream)[0]
        volumes = [name for name, shape in shapes.items() if len(shape) >= 3]
        if not volumes and len(shapes) != 1:
            raise InputError("this archive holds no 3D array. Unpack it, or save the volume with numpy.save.")
        if len(volumes) > 1:
            count = sum(math.prod(shapes[name][:-3]) for name in volumes)
            names = ", ".join(name.removesuffix(".npy") for name in volumes[:_LISTED_ARRAYS])
            raise InputError(f"it holds many volumes ({count:,}, under {names}). Save each on its own.")
        with archive.open(next(iter(volumes or shapes))) as stream:
            return _read_volume(stream)


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    major, _ = npy.read_magic(stream)
    shape, _, dtype = (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(stream)
    return shape, dtype


def _read_volume(stream: IO[bytes]) -> np.ndarray:
    stored_shape, dtype = _read_header(stream)
    check_real(dtype)
    shape = volume_shape(stored_shape)
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False).reshape(shape)
