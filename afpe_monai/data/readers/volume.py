"""Volumes and label maps, from any format into LPS axis order."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from monai.data import MetaTensor
from nibabel import orientations

from afpe_monai.data.readers.arrays import check_real, read_npy, read_npz, volume_shape
from afpe_monai.data.readers.formats import detect_format, unsupported
from afpe_monai.data.readers.grid import SourceGrid
from afpe_monai.data.readers.guards import reading
from afpe_monai.data.readers.nifti import read_nifti
from afpe_monai.data.readers.pixels import as_image, check_finite
from afpe_monai.data.readers.series import read_series
from afpe_monai.errors import InputError

_Convert = Callable[[np.ndarray], np.ndarray]

_LPS = orientations.axcodes2ornt("LPS")
_LABEL_TYPES = (np.uint8, np.int16, np.int32, np.int64)  # Torch computes little with wider unsigned types.
_LABEL_TOLERANCE = 1e-3  # A label stored through NIfTI's slope comes back only nearly whole.


def read_volume(path: Path) -> MetaTensor:
    """Read a (1, x, y, z) float32 volume whose axes run toward the patient's left, back and head.

    `path` is a NIfTI, .npy or .npz file, a folder with one DICOM series, or any one file of a series.
    """
    return _read(Path(path), _to_intensities)


def read_mask(path: Path) -> MetaTensor:
    """Read a label map like `read_volume`, in the smallest integer type that holds its labels."""
    return _read(Path(path), _to_labels)


def volume_from_array(array: np.ndarray, name: str, spacing: Sequence[float] | None = None) -> MetaTensor:
    """What `read_volume` gives, for a copy of an array in LPS order with `spacing` in millimetres."""
    with reading(name):
        return _from_array(array, name, spacing, _to_intensities)


def mask_from_array(array: np.ndarray, name: str, spacing: Sequence[float] | None = None) -> MetaTensor:
    """What `read_mask` gives, for a copy of an array in LPS order with `spacing` in millimetres."""
    with reading(name):
        return _from_array(array, name, spacing, _to_labels)


def _read(path: Path, convert: _Convert) -> MetaTensor:
    with reading(path):
        match "dicom" if path.is_dir() else detect_format(path):
            case "dicom":
                values, affine, has_spacing = read_series(path)
            case "nifti":
                values, affine, has_spacing = read_nifti(path)
            case "npy":
                return _from_array(read_npy(path), path, None, convert)
            case "npz":
                return _from_array(read_npz(path), path, None, convert)
            case _:
                raise unsupported("volume")
        turn = orientations.ornt_transform(orientations.io_orientation(affine), _LPS)
        affine = affine @ orientations.inv_ornt_aff(turn, values.shape)
        values = orientations.apply_orientation(values, turn)
        return _finish(values, affine, path, convert, has_spacing)


def _from_array(
    array: np.ndarray, name: Path | str, spacing: Sequence[float] | None, convert: _Convert
) -> MetaTensor:
    values = np.asarray(array)
    values = values.reshape(volume_shape(values.shape))
    if spacing is not None and not (len(spacing) == 3 and all(0 < size < np.inf for size in spacing)):
        raise InputError(f"the spacing must be three positive numbers of millimetres, not {spacing}.")
    x, y, z = (1, 1, 1) if spacing is None else spacing
    return _finish(values, np.diag([-x, -y, z, 1]), name, convert, spacing is not None)


def _finish(
    values: np.ndarray, affine: np.ndarray, name: Path | str, convert: _Convert, has_spacing: bool
) -> MetaTensor:
    check_real(values.dtype)
    return as_image(convert(values)[None], affine, name, SourceGrid(values.shape), has_spacing=has_spacing)


def _to_intensities(values: np.ndarray) -> np.ndarray:
    intensities = values.astype(np.float32, order="C")
    if values.dtype.kind == "f":
        check_finite(intensities)
    return intensities


def _to_labels(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f":
        check_finite(values)
        whole = np.rint(values)
        if (fractional := np.abs(values - whole) > _LABEL_TOLERANCE).any():
            raise InputError(
                f"a mask holds whole numbers, but this has values such as {values[fractional][0]:.4g}. "
                "Threshold it, or resample it by nearest neighbour."
            )
        values = whole
    low, high = int(values.min()), int(values.max())
    for dtype in _LABEL_TYPES:
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return values.astype(dtype, order="C")
    raise InputError(f"its values ({low:.3g} to {high:.3g}) are too large to be labels.")
