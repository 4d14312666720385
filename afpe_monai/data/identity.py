"""Telling cases apart by what their files hold, whatever the files are called and wherever they lie."""

import hashlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from torch import Tensor

from afpe_monai.data.cases import Case, Cohort, as_cell
from afpe_monai.data.readers.dicom.series import files_behind, series_headers
from afpe_monai.data.readers.formats import file_stamps, looks_like_dicom
from afpe_monai.data.scan import Scan
from afpe_monai.errors import InputError
from afpe_monai.files import cache_file, cache_root, digest_of, file_sha256, write_text
from afpe_monai.tables import name_key

SAMPLED_PIXELS = 2**16


def case_digest(case: Case) -> str:
    """Sums up a case's images, its label maps and its label there. Empty if a file cannot be read."""
    scans = (case.scan, *case.channels, case.mask, case.segmentation)
    parts = [scan_digest(scan) for scan in scans if scan is not None]
    return digest_of(*parts, *_selection(case)) if all(parts) else ""


def inputs_digest(case: Case) -> list[str]:
    """Sums up which series a case's scans are, and its covariates. Empty if it has neither."""
    known = sorted((name_key(str(name)), as_cell(value)) for name, value in case.covariates.items())
    return [digest_of(list(map(name_key, case.channel_names)), known)] if known or case.channel_names else []


def location_digest(case: Case) -> str:
    """Sums up where a case's files lie, and so survives editing them."""
    files = [case.scan, *case.channels, case.mask]
    return digest_of(*files, *_selection(case)) if all(isinstance(f, Path | None) for f in files) else ""


def scan_digest(scan: Path | Scan | np.ndarray) -> str:
    """Sums up the bytes of one scan. Empty if it cannot be read, which its reader reports."""
    if isinstance(scan, Scan):
        return scan.digest
    if isinstance(scan, np.ndarray):
        return hashlib.sha256(np.ascontiguousarray(scan).data).hexdigest()[:32]
    try:
        files = files_behind(scan)
        known = cache_file(cache_root() / "digests", digest_of(scan.absolute(), *file_stamps(files)))
        if known.is_file():
            return known.read_text()
        if len(files) > 1 and any(map(looks_like_dicom, files)):
            with suppress(InputError):  # A folder may hold other series, and stray files.
                files = list(series_headers(scan))
        digest = digest_of(*sorted(map(file_sha256, files)))
    except (InputError, OSError):
        return ""
    write_text(known, digest)
    return digest


def pixel_digest(image: Tensor) -> str:
    """Sums up a preprocessed image, and so survives saving its file again in another form."""
    pixels = image.flatten()
    sample = pixels[:: len(pixels) // SAMPLED_PIXELS | 1]
    return digest_of(list(image.shape), scan_digest(sample.numpy())) if sample.max() != sample.min() else ""


def table_digests(cohort: Cohort) -> dict[str, str]:
    """The SHA-256 of each table that the labels came from, by its name."""
    return {} if cohort.synthetic else {table.name: file_sha256(table) for table in cohort.tables}


def _selection(case: Case) -> list[int | None]:
    """Which part of its files a case is. Stored digests know no acquisition."""
    return [case.label] if case.acquisition is None else [case.label, case.acquisition]
