"""Turning the files and folders that a user names into cases to predict."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from afpe_monai.data.cases import Case
from afpe_monai.data.masks import labels_of
from afpe_monai.data.readers import find_inputs, read_mask
from afpe_monai.data.readers.search import Paths, as_paths
from afpe_monai.data.scans import ScanType, scan_type
from afpe_monai.data.sources.medmnist import data_set_names, holds_splits, read_split
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)


def find_cases(
    paths: Paths | None,
    kind: str,
    mask: Path | str | None = None,
    labels: Sequence[int] | None = None,
    trained_on: str = "",
) -> list[Case]:
    """One case for each input, for each label of a label map, and for each test row of a MedMNIST file.

    Args:
        paths: Files, and folders to search.
        kind: What to look for.
        mask: A label map that belongs to the one volume in `paths`.
        labels: The labels to predict, instead of all that a label map holds.
        trained_on: Data set names. Of several MedMNIST files in a folder, only these are used, if present.
    """
    if not paths:
        return []  # MONAI builds a config's data set just to check that it has one
    named, scan = as_paths(paths), scan_type(kind)
    files = find_inputs(named, scan.files)
    if not files:
        raise InputError(f"Found no {kind} in {', '.join(map(str, named))}.")
    if mask is not None:
        if not scan.takes_mask or len(files) > 1:
            raise InputError(f"A mask belongs to one volume, but the input is {len(files)} {kind}(s).")
        whole = Case(str(files[0]), files[0].absolute(), mask=Path(mask).absolute())
        return _by_label(whole, labels or labels_in(Path(mask)))
    if labels and not scan.is_label_map:
        raise InputError("--labels chooses among the labels of a mask. Give --mask too.")
    if scan.from_array:
        files = _without_other_data_sets(files, set(named), data_set_names(trained_on))
    return [case for file in files for case in _cases_in(file, scan, labels)]


def labels_in(path: Path) -> list[int]:
    return labels_of(read_mask(path).numpy(), str(path))


def _cases_in(file: Path, scan: ScanType, labels: Sequence[int] | None) -> Iterator[Case]:
    whole = Case(str(file), file.absolute())
    try:
        if scan.from_array and holds_splits(file):
            yield from (replace(row, id=f"{file}#{row.id}") for row in read_split(file, "test"))
        elif scan.is_label_map and (labels or len(found := labels_in(file)) > 1):
            yield from _by_label(whole, labels or found)
        else:
            yield whole
    except InputError:
        yield whole  # reading it again reports the cause beside those of the other inputs


def _by_label(case: Case, labels: Sequence[int]) -> list[Case]:
    return [replace(case, id=f"{case.id}#{label}", label=label) for label in labels]


def _without_other_data_sets(files: list[Path], named: set[Path], trained_on: Sequence[str]) -> list[Path]:
    data_sets = [file for file in files if file not in named and holds_splits(file)]
    others = [file for file in data_sets if file.stem not in trained_on]
    if not others or others == data_sets:
        return files
    logger.warning("Skipping data sets that this bundle was not trained on: %s.", ", ".join(map(str, others)))
    return [file for file in files if file not in others]
