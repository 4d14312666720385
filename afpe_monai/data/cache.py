"""Preprocessed cases on disk."""

import hashlib
import logging
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from afpe_monai.data.cases import Case
from afpe_monai.data.readers.formats import file_stamps
from afpe_monai.data.readers.series import files_behind
from afpe_monai.data.scan import Scan
from afpe_monai.data.transforms.base import with_pixels
from afpe_monai.errors import InputError
from afpe_monai.files import cache_root
from afpe_monai.tensor_files import load_tensors, save_tensors
from afpe_monai.version import __version__

logger = logging.getLogger(__name__)

CACHE_FORMAT = 4  # Raise it whenever a reader or a transform changes its result.
KEPT = ("label", "label_indices", "source")  # What `reading` may leave beside the image.
AFFINES = ("affine", "original_affine")

Entry = dict[str, Any]


class UnwritableCacheError(InputError):
    """No fault of any one case."""


def folder_for(reading: Sequence[Callable]) -> Path:
    settings = pickle.dumps((__version__, CACHE_FORMAT, list(reading)))
    return cache_root() / "cases" / hashlib.sha256(settings).hexdigest()[:16]


def fingerprint(case: Case) -> str:
    stamps = [_stamp(source) for source in (case.scan, case.mask, case.segmentation, *case.channels)]
    return hashlib.sha256(repr((case.label, case.spacing, case.acquisition, stamps)).encode()).hexdigest()[
        :32
    ]


def write_entry(sample: Mapping[str, Any], path: Path | None) -> Entry:
    """The part of `sample` that is kept, also saved at `path` if there is one."""
    image = sample["image"]
    # A clone, because saving a view would save all that it was cut from. Lists load faster than tensors.
    entry: Entry = {
        "image": image.as_tensor().clone(),
        "affines": {key: image.meta[key].tolist() for key in AFFINES if key in image.meta},
        "meta": {key: tuple(map(int, image.meta[key])) for key in ["spatial_shape"] if key in image.meta},
        "warnings": sample.get("warnings", []),
    }
    entry["meta"] |= {key: bool(image.meta[key]) for key in ("has_spacing", "in_memory") if key in image.meta}
    entry |= {key: sample[key] for key in KEPT if key in sample}
    try:
        if path is not None:
            save_tensors(entry, path)
    except (InputError, RuntimeError) as error:  # Torch raises its own error over that of a failed write.
        reason = getattr(error.__cause__ or error.__context__, "strerror", None) or "the write failed"
        raise UnwritableCacheError(
            f"Cannot write the cache in {cache_root()}: {reason}. "
            "Set AFPE_MONAI_CACHE to a folder that can be written and has room."
        ) from error
    return _with_arrays(entry)


def load_entry(path: Path, mmap: bool, verify: bool) -> Entry | None:
    if not os.path.isfile(path):  # noqa: PTH113 - `Path.is_file` raises below a folder that is closed to us.
        return None
    try:
        return _with_arrays(load_tensors(path, mmap, verify))
    except InputError:
        logger.warning("The cache entry %s is damaged, so its case is read again.", path)
        return None


def image_of(entry: Entry) -> MetaTensor:
    """With geometry of its own, since MONAI's transforms change that in place."""
    affines = {key: torch.from_numpy(affine.copy()) for key, affine in entry["affines"].items()}
    return with_pixels(_template(entry["image"].dim()), entry["image"], **affines, **entry["meta"])


@lru_cache
def _template(axes: int) -> MetaTensor:
    """MONAI notes the number of spatial axes when a tensor is constructed, and its crops rely on that."""
    return MetaTensor(torch.empty([1] * axes))


def _with_arrays(entry: Entry) -> Entry:
    return {**entry, "affines": {key: np.array(rows) for key, rows in entry["affines"].items()}}


def _stamp(source: Path | Scan | np.ndarray | None) -> object:
    if isinstance(source, np.ndarray):
        return source.shape, source.dtype.str, hashlib.sha256(np.ascontiguousarray(source).data).hexdigest()
    return source.digest if isinstance(source, Scan) else source and file_stamps(files_behind(Path(source)))
