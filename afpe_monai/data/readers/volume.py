"""Volumes and label maps as `MetaTensor`s."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from monai.data import MetaTensor

from afpe_monai.data.readers.guards import reading
from afpe_monai.data.readers.image import as_image
from afpe_monai.data.readers.oriented import Oriented, as_mask, as_volume, from_array, read_stored


def read_volume(path: Path, acquisition: int | None = None) -> MetaTensor:
    """Read a (channels, x, y, z) float32 volume whose axes run toward the patient's left, back and head.

    `path` is a volume's file, a folder with one DICOM series, or any one file of a series. The channels
    are a 4D file's volumes in stored order, or a series' echoes or phases by echo time and then by time.
    `acquisition` reads only that one, from 0, of those that `count_acquisitions` counts.
    """
    path = Path(path)
    with reading(path):
        return _wrap(as_volume(read_stored(path, False, acquisition), path), path)


def read_mask(path: Path) -> MetaTensor:
    """Read a label map like `read_volume`, in the smallest integer type that holds its labels.

    It has one channel, unless the segments of a DICOM SEG or a .seg.nrrd overlap. Then it has one for each
    layer, and each label is in one of them. `meta["label_names"]` has the names that the file gives.
    """
    path = Path(path)
    with reading(path):
        return _wrap(as_mask(read_stored(path, holds_labels=True)), path)


def volume_from_array(array: np.ndarray, name: str, spacing: Sequence[float] | None = None) -> MetaTensor:
    """What `read_volume` gives, for a copy of an array in LPS order with `spacing` in millimetres."""
    with reading(name):
        return _wrap(as_volume(from_array(array, spacing), name), name)


def mask_from_array(array: np.ndarray, name: str, spacing: Sequence[float] | None = None) -> MetaTensor:
    """What `read_mask` gives, for a copy of an array in LPS order with `spacing` in millimetres."""
    with reading(name):
        return _wrap(as_mask(from_array(array, spacing)), name)


def _wrap(volume: Oriented, name: Path | str) -> MetaTensor:
    return as_image(volume.values, volume.affine, name, volume.source, **volume.meta)
