"""The file of `predict --embeddings`."""

import logging
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from afpe_monai.errors import InputError
from afpe_monai.files import atomic_path, check_replaceable
from afpe_monai.versioning import stamp

logger = logging.getLogger(__name__)


def check_embeddings_file(path: Path) -> None:
    if path.suffix != ".npz":
        raise InputError(f"--embeddings {path} must end in .npz.")
    check_replaceable(path, _holds_embeddings, "--embeddings")


def write_embeddings(path: Path, ids: Sequence[str], features: np.ndarray) -> None:
    version = stamp("embeddings")["format_version"]
    with atomic_path(path) as scratch:
        np.savez(scratch, format_version=version, ids=np.array(ids), features=features)
    logger.info("Wrote %d features for each case to %s.", features.shape[1], path)


def _holds_embeddings(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return set(archive.namelist()) == {"format_version.npy", "ids.npy", "features.npy"}
    except (OSError, zipfile.BadZipFile):
        return False
