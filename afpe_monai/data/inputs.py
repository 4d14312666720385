"""Turning the files and folders that a user names into cases to predict."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from afpe_monai.data.cases import Case
from afpe_monai.data.masks import LabelMap, PackedLabelMap, note_empty_masks
from afpe_monai.data.readers import count_acquisitions, find_inputs
from afpe_monai.data.readers.search import Paths, as_paths
from afpe_monai.data.scan_types import VOLUME, ScanType, scan_type
from afpe_monai.data.sources.published import data_set_names, holds_splits, read_split
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)


def find_cases(
    paths: Paths | None,
    kind: str,
    mask: Path | str | None = None,
    labels: Sequence[int] | None = None,
    trained_on: str = "",
    num_channels: int | None = None,
    choose: Callable[[list[Path], list[Path]], list[Path]] | None = None,
) -> list[Case]:
    """One case for each input, for each label of a label map, and for each test row of a MedMNIST file.

    Args:
        paths: Files, and folders to search.
        kind: What to look for.
        mask: A label map that belongs to the one volume in `paths`, or a folder with one for each object.
        labels: The labels to predict, instead of all that a label map holds.
        trained_on: Data set names. Of several MedMNIST files in a folder, only these are used, if present.
        num_channels: How many the model takes. With 1, each acquisition of a DICOM series is a case.
        choose: Picks among the scans that are found, given `paths`.
    """
    if not paths:
        return []  # MONAI builds a config's data set just to check that it has one
    named, scan = as_paths(paths), scan_type(kind)
    files = find_inputs(named, "mask" if scan.is_label_map else scan.files)
    if not files:
        raise InputError(f"Found no {kind} in {', '.join(map(str, named))}.")
    files = choose(files, named) if choose else files
    if mask is not None:
        if not scan.takes_mask or len(files) > 1:
            raise InputError(f"A mask belongs to one volume, but the input is {len(files)} {kind}(s).")
        whole = Case(files[0].absolute(), id=str(files[0]), mask=Path(mask).absolute())
        return _by_acquisition(_cases_of_mask(whole, Path(mask), labels), scan, num_channels)
    if labels and not scan.is_label_map:
        raise InputError("--labels chooses among the labels of a mask. Give --mask too.")
    if scan.has_slices:
        files = _without_other_data_sets(files, set(named), data_set_names(trained_on))
    found = {file: _cases_in(file, scan, labels, may_be_empty=file not in named) for file in files}
    return _skipping_empty(
        {file: _by_acquisition(cases, scan, num_channels) for file, cases in found.items()}
    )


def _by_acquisition(cases: list[Case], scan: ScanType, num_channels: int | None) -> list[Case]:
    """The `cases` of one file, for each of its acquisitions."""
    if num_channels != 1 or scan is not VOLUME or not (cases and isinstance(cases[0].scan, Path)):
        return cases
    if (count := count_acquisitions(cases[0].scan)) == 1:
        return cases
    return [
        replace(case, id=f"{case.id}#acquisition{index + 1}", acquisition=index)
        for index in range(count)
        for case in cases
    ]


def _cases_in(file: Path, scan: ScanType, labels: Sequence[int] | None, may_be_empty: bool) -> list[Case]:
    whole = Case(file.absolute(), id=str(file))
    try:
        if scan.has_slices and holds_splits(file):
            return [replace(row, id=f"{file}#{row.id}") for row in read_split(file, "test")]
        if scan.is_label_map:
            return _by_label(whole, file, labels, may_be_empty=may_be_empty, always_numbered=False)
    except InputError:
        pass  # reading it again reports the cause beside those of the other inputs
    return [whole]


def _cases_of_mask(whole: Case, mask: Path, labels: Sequence[int] | None) -> list[Case]:
    files = find_inputs(mask, "mask") if mask.is_dir() else [mask]
    if files == [mask]:  # A file, or a DICOM series.
        return _by_label(whole, mask, labels, may_be_empty=False, always_numbered=True)
    if labels:
        raise InputError(
            f"--labels chooses among the labels of one file, but {mask} is a folder. Name a file."
        )
    found = {}
    for file in (file for file in files if file.resolve() != Path(str(whole.scan)).resolve()):
        case = replace(whole, id=f"{whole.id}#{file.relative_to(mask).as_posix()}", mask=file.absolute())
        try:
            named = replace(case, label_name=_stem(file))
            found[file] = _by_label(named, file, None, may_be_empty=True, always_numbered=False)
        except InputError:
            found[file] = [case]  # reading it again reports the cause beside those of the other inputs
    if not found:
        raise InputError(f"Found no mask in {mask}.")
    return _skipping_empty(found)


def _by_label(
    case: Case, file: Path, labels: Sequence[int] | None, *, may_be_empty: bool, always_numbered: bool
) -> list[Case]:
    """A case for each label of `file`. Unless `always_numbered`, the only one keeps the id of `case`."""
    label_map = LabelMap(scan_type("mask").read(file), str(file))
    if may_be_empty and not label_map.boxes:
        return []
    found = label_map.labels() if not (labels and label_map.boxes) else labels
    is_only = len(found) == 1 and not labels and not always_numbered
    packed = PackedLabelMap(label_map, file.absolute())
    return [
        replace(
            case,
            id=case.id if is_only else f"{case.id}#{label}",
            label=label,
            label_name=label_map.label_names.get(label, case.label_name if is_only else None),
            label_map=packed,
        )
        for label in found
    ]


def _skipping_empty(found: dict[Path, list[Case]]) -> list[Case]:
    note_empty_masks([file for file, cases in found.items() if not cases], len(found))
    return [case for cases in found.values() for case in cases]


def _stem(file: Path) -> str:
    return Path(file.name.removesuffix(".gz")).stem.removesuffix(".seg")


def _without_other_data_sets(files: list[Path], named: set[Path], trained_on: Sequence[str]) -> list[Path]:
    data_sets = [file for file in files if file not in named and holds_splits(file)]
    others = [file for file in data_sets if file.stem not in trained_on]
    if not others or others == data_sets:
        return files
    logger.warning("Skipping data sets that this bundle was not trained on: %s.", ", ".join(map(str, others)))
    return [file for file in files if file not in others]
