"""Writing a predicted label map on its scan's own grid, without replacing anybody's file."""

import gzip
import hashlib
import itertools
from contextlib import suppress
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image, PngImagePlugin

from afpe_monai.data.readers.formats import detect_format
from afpe_monai.data.readers.nifti import read_header
from afpe_monai.data.source_grid import Source
from afpe_monai.errors import InputError
from afpe_monai.files import atomic_path
from afpe_monai.tasks import Segmentation

_PNG_KEY = "Software"
_PLACING = ("qform", "sform", "quatern", "qoffset", "srow")


def as_stored_labels(labels: np.ndarray, source: Source, task: Segmentation) -> np.ndarray:
    """The label map as its file holds it: on the scan's own grid, with the training labels' values.

    Args:
        labels: Class indices `(times, *source.shape)`.
        source: The scan's grid.
        task: Gives each class's value.

    Returns:
        An array in the axis order of the scan's file, with the times last if there are several.
        A video's is `(columns, rows, frames)`, as viewers show a stack.
    """
    values = np.array([0, *task.values], np.min_scalar_type(max(task.values)))
    stored = np.stack([source.as_stored(values[stack]) for stack in labels], axis=-1)
    stored = stored[..., 0] if len(labels) == 1 else stored
    return stored if source.timestamps is None else stored.T


def write_label_map(labels: np.ndarray, source: Source, task: Segmentation, folder: Path) -> Path:
    """Write `labels` `(times, *source.shape)` with the values of the training labels, and return the file.

    Its name is the scan's stem. A number follows if a file of that name is not an earlier result for this
    same scan, or has been edited since.
    """
    stored = as_stored_labels(labels, source, task)
    path = _free_name(folder, source, ".png" if stored.ndim == 2 else ".nii.gz")
    with atomic_path(path) as scratch:
        if stored.ndim == 2:
            _save_picture(stored, _mark(source, stored), scratch)
        else:
            _save_volume(stored, source, scratch)
    return path


def stem_of(path: Path) -> str:
    """Dots within a folder's name, or one without a known suffix, are part of it, as in a DICOM UID."""
    name = path.name.removesuffix(".gz")
    stem, _, suffix = name.rpartition(".")
    return stem if stem and not suffix.isdecimal() and not path.is_dir() else name


def _free_name(folder: Path, source: Source, suffix: str) -> Path:
    stem = stem_of(Path(source.path))
    paths = (folder / f"{stem}{f'_{n}' * (n > 1)}{suffix}" for n in itertools.count(1))
    return next(path for path in paths if not path.exists() or _is_earlier_result(path, source))


def _mark(source: Source, stored: np.ndarray) -> str:
    digest = hashlib.sha256(str(Path(source.path).resolve()).encode(errors="replace"))
    digest.update(np.ascontiguousarray(stored).data)
    return f"afpe-monai {digest.hexdigest()[:32]}"


def _is_earlier_result(path: Path, source: Source) -> bool:
    with suppress(Exception):  # Whatever cannot be read is not ours.
        if path.suffix == ".png":
            with Image.open(path) as picture:
                return picture.info.get(_PNG_KEY) == _mark(source, np.asarray(picture))
        volume = nibabel.Nifti1Image.from_filename(path)
        stated = volume.header["descrip"].item().decode()
        return stated.startswith("afpe-monai") and stated == _mark(source, np.asarray(volume.dataobj))
    return False


def _save_picture(stored: np.ndarray, mark: str, path: Path) -> None:
    if stored.dtype.itemsize > 2:
        raise InputError("PNG holds no label above 65,535. Train with smaller values.")
    notes = PngImagePlugin.PngInfo()
    notes.add_text(_PNG_KEY, mark)
    Image.fromarray(stored).save(path, pnginfo=notes)


def _save_volume(stored: np.ndarray, source: Source, path: Path) -> None:
    scan = Path(source.path)
    if source.timestamps is not None:
        volume = nibabel.Nifti1Image(stored, np.diag([-source.spacing[1], -source.spacing[0], 1, 1]))
    else:
        volume = nibabel.Nifti1Image(stored, np.array(source.affine))
        volume.header.set_xyzt_units("mm")
    if scan.is_file() and detect_format(scan) == "nifti":
        # Even a header that contradicts itself, since each viewer then treats both files alike.
        header = read_header(scan)
        for name in ("pixdim", "xyzt_units", *(key for key in header if key.startswith(_PLACING))):
            volume.header[name] = header[name]
        volume = nibabel.Nifti1Image(stored, None, volume.header)
    volume.header["descrip"] = _mark(source, stored).encode()
    path.write_bytes(gzip.compress(volume.to_bytes(), compresslevel=3, mtime=0))
