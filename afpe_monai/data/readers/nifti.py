"""NIfTI-1 and NIfTI-2 files.

`nibabel.load` mends a header without a word (a spacing of 0 becomes 1) and stops reading before gzip's
checksum, so this uses nibabel's header classes on a stream of its own.
"""

import gzip
import logging
import math
from pathlib import Path

import numpy as np
from nibabel import Nifti1Header, Nifti2Header
from nibabel.affines import voxel_sizes

from afpe_monai.data.readers.formats import unsupported
from afpe_monai.data.readers.guards import check_volume_size, damaged, format_shape
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # Metres and microns. Files that name no unit mean millimetres.
_MAX_PADDING = 2**26


def read_nifti(path: Path) -> tuple[np.ndarray, np.ndarray, bool]:
    """The values in stored order, their RAS affine in millimetres, and whether it has a spacing."""
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        header = _parse_header(stream.read(Nifti2Header.sizeof_hdr))
        shape, dtype = _volume_shape(header), header.get_data_dtype()
        size = math.prod(shape) * dtype.itemsize
        stream.seek(max(header.get_data_offset(), header.single_vox_offset))
        content = stream.read(size)
        if len(content) < size:
            raise damaged(f"{len(content):,} of {size:,} bytes of voxels")
        stream.read(_MAX_PADDING)  # gzip compares its checksum on reaching the end.
    values = np.frombuffer(content, dtype).reshape(shape, order="F")
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0) and dtype.kind in "iuf":
        values = values.astype(np.float32) * np.float32(slope) + np.float32(intercept)
    return values, *_geometry(header, path)


def _parse_header(start: bytes) -> Nifti1Header:
    if start[344:348] == b"n+1\0":
        return Nifti1Header(start[: Nifti1Header.sizeof_hdr], check=False)
    if start[4:8] == b"n+2\0":
        return Nifti2Header(start, check=False)
    raise unsupported("volume")


def _volume_shape(header: Nifti1Header) -> tuple[int, ...]:
    shape = header.get_data_shape()
    if len(shape) < 3:
        raise InputError(f"it holds a flat image of {format_shape(shape)}, where a 3D volume is needed.")
    if (count := math.prod(shape[3:])) != 1:
        raise InputError(f"it holds {count} volumes ({format_shape(shape)}). Save each as a file of its own.")
    check_volume_size(shape[:3])
    return shape[:3]


def _geometry(header: Nifti1Header, path: Path) -> tuple[np.ndarray, bool]:
    pixdim = np.abs(header["pixdim"][1:4]).astype(np.float64)
    has_pixdim = bool(np.isfinite(pixdim).all() and pixdim.all())
    qform = _qform(header, pixdim if has_pixdim else np.ones(3))
    sform = _sform(header)
    if sform is not None:
        if has_pixdim and not np.allclose(voxel_sizes(sform), pixdim, rtol=1e-3, atol=0):
            logger.warning(
                "%s: pixdim (%s) conflicts with the sform's spacing (%s). The sform is used.",
                path,
                *(" x ".join(f"{size:.4g}" for size in sizes) for sizes in (pixdim, voxel_sizes(sform))),
            )
        if qform is not None and np.linalg.det(qform) * np.linalg.det(sform) < 0:
            logger.warning("%s: its qform and sform disagree on left and right. The sform is used.", path)
    affine = sform if sform is not None else qform
    if affine is None:
        logger.warning("%s: it states no orientation, so its axes are taken as left, back, head (LPS).", path)
        affine = np.diag([*((pixdim if has_pixdim else 1) * np.array([-1.0, -1.0, 1.0])), 1])
    has_spacing = sform is not None or has_pixdim
    if has_spacing:
        affine[:3] *= _MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
    return affine, has_spacing


def _sform(header: Nifti1Header) -> np.ndarray | None:
    sform = header.get_sform()
    usable = (
        header["sform_code"] > 0 and np.isfinite(sform).all() and np.linalg.matrix_rank(sform[:3, :3]) == 3
    )
    return sform if usable else None


def _qform(header: Nifti1Header, spacing: np.ndarray) -> np.ndarray | None:
    if header["qform_code"] <= 0:
        return None
    mended = header.copy()
    mended["pixdim"][:4] = (-1 if header["pixdim"][0] < 0 else 1, *spacing)
    try:
        qform = mended.get_qform()
    except ValueError:  # The quaternion is longer than 1.
        return None
    return qform if np.isfinite(qform).all() else None
