"""Reading a manifest's rows as cases, and giving cases from Python the form of one."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from afpe_monai.data.cases import Case, as_cell
from afpe_monai.data.readers.formats import is_scan_name, portable
from afpe_monai.data.scan import Scan
from afpe_monai.data.sources.columns import Files, Manifest, find_roles, open_manifest
from afpe_monai.data.sources.labels import TargetReader
from afpe_monai.data.sources.splits import Listed, read_split_name
from afpe_monai.errors import InputError, Problems
from afpe_monai.tables import Row, Table, is_missing, parse_number

logger = logging.getLogger(__name__)

_Readers = dict[str, Callable[[Row], Any]]  # What reads each of a case's fields from its row.
_ID = "id of the case"


def read_labelled(manifest: Manifest, read_target: TargetReader | None, problems: Problems) -> Listed:
    """Each case after its split, if one is listed. It raises `problems`, with those that it finds."""
    readers = _readers(manifest, Files.existing) | ({"target": read_target} if read_target else {})
    if column := manifest.roles.get("split"):
        readers["split"] = partial(read_split_name, manifest.table, column=column)
    listed = []
    lines: dict[tuple[Any, ...], int] = {}
    for row, split, case in _read_rows(manifest, readers, problems):
        files = (case.id,) if manifest.cases else (case.scan, case.channels, case.mask, case.label)
        if (first := lines.setdefault(files, row.line)) != row.line:
            hint = ", or if each row names one finding, give --task multilabel" * bool(read_target)
            problems.append(
                f"{manifest.table.where(row)}: {case.id} is listed twice (also at {first}). Remove one{hint}."
            )
        listed.append((split, replace(case, cells=case.cells if manifest.cases else row.cells)))
    problems.raise_if_any(manifest.table.path)
    return listed


def read_unlabelled(path: Path, channels: Sequence[str] | None, **options: Any) -> list[Case]:
    """A manifest's cases in its order, whether or not their files exist. Labels and splits are ignored."""
    manifest = open_manifest(path, as_names(channels), labelled=False, **options)
    problems = Problems()
    cases: dict[str, Case] = {}
    for row, _, case in _read_rows(manifest, _readers(manifest, Files.listed), problems):
        first = cases.setdefault(case.id, replace(case, cells=row.cells))
        if vars(first) != vars(case) | {"cells": first.cells}:
            problems.append(
                f"{manifest.table.where(row)}: {case.id} is listed twice, and differently. Remove one."
            )
    problems.raise_if_any(path)
    if repeats := len(manifest.table.rows) - len(cases):
        logger.warning("%s: %d row(s) repeat a case, which is predicted once.", path.name, repeats)
    return list(cases.values())


def as_names(setting: Sequence[str] | None) -> list[str]:
    """A setting's column names. A command line gives one name bare, and one such as 2020 as a number."""
    names = [setting] if isinstance(setting, str | int) else setting or ()
    return [str(name) for name in names if name != ""]


def _readers(manifest: Manifest, locate: Callable[[Files, Row], Path]) -> _Readers:
    table, roles = manifest.table, manifest.roles
    cells = {"patient": _read_patient, "label": _read_mask_label, "spacing": _read_spacing}
    readers: _Readers = {f: partial(read, table, column=roles[f]) for f, read in cells.items() if f in roles}
    if manifest.cases:
        return readers
    first, *others = (Files(table, column, search=True) for column in manifest.images)
    if manifest.series:
        named = list(zip(manifest.series, manifest.images, (first, *others), strict=True))
        # With every cell empty, locating the first says so.
        readers["scan"] = lambda row: (
            {name: locate(files, row) for name, column, files in named if not is_missing(row[column])}
            or locate(first, row)
        )
    else:
        readers["scan"] = partial(locate, first)
        readers["channels"] = lambda row: tuple(locate(files, row) for files in others)
    readers["covariates"] = lambda row: {c: _read_covariate(table, row, c) for c in manifest.covariates}
    if "mask" in roles:
        masks = Files(table, roles["mask"], search=False)  # A search by id might find the image.
        readers["mask"] = lambda row: locate(masks, row) if row[roles["mask"]] else None
    if "segmentation" in roles:
        readers["segmentation"] = partial(locate, Files(table, roles["segmentation"], search=False))
    return readers


def _read_rows(
    manifest: Manifest, readers: _Readers, problems: Problems
) -> Iterator[tuple[Row, str | None, Case]]:
    """Each row that can be read, with its split and its case."""
    for row, name in zip(manifest.table.rows, _names(manifest), strict=True):
        fields = {}
        for field, read in readers.items():
            with problems.collect():
                fields[field] = read(row)
        if len(fields) < len(readers):
            continue
        split = fields.pop("split", None)
        if manifest.cases:
            yield row, split, replace(manifest.cases[row.line], **fields)
            continue
        case = Case(id=name if fields.get("label") is None else f"{name}#{fields['label']}", **fields)
        if len({case.scan, *case.channels}) <= len(case.channels):
            what = "series" if manifest.series else "channels"
            problems.append(f"{manifest.table.where(row)}: two {what} are the same file. Correct a path.")
        yield row, split, case


def _names(manifest: Manifest) -> list[str]:
    """Each row's first image as listed, followed by any channel or mask of which that image has several."""
    table, (first, *others) = manifest.table, manifest.images
    columns = manifest.images if manifest.series else ()
    cells = [next((row[c] for c in columns if not is_missing(row[c])), row[first]) for row in table.rows]
    names = [
        unicodedata.normalize("NFC", portable(cell)) or table.where(row)
        for cell, row in zip(cells, table.rows, strict=True)
    ]
    for column in filter(None, (*others, manifest.roles.get("mask"))):
        pairs = [(name, portable(row[column])) for name, row in zip(names, table.rows, strict=True)]
        files_of = defaultdict(set)
        for name, file in pairs:
            files_of[name].add(file)
        names = [f"{name}#{file}" if file and len(files_of[name]) > 1 else name for name, file in pairs]
    return names


def _read_patient(table: Table, row: Row, column: str) -> str | None:
    return None if is_missing(row[column]) else row[column]


def _read_covariate(table: Table, row: Row, column: str) -> str:
    """A number with a decimal point, since only the table can tell what its commas mean."""
    return row[column] if parse_number(row[column]) is None else f"{table.number(row, column):.15g}"


def _read_mask_label(table: Table, row: Row, column: str) -> int | None:
    if is_missing(row[column]):
        return None
    value = table.number(row, column)
    if not value.is_integer() or value < 1:
        raise InputError(f"{table.where(row)}: {column} is {row[column]!r}. Write a whole number from 1 up.")
    return int(value)


def _read_spacing(table: Table, row: Row, column: str) -> tuple[float, ...] | None:
    if is_missing(row[column]):
        return None
    text = row[column].lower().replace("mm", " ").strip("[]() ")
    parts = re.split(r",\s+|[\sx×;\\]+", text)
    if len(parts) == 1 and ("." in text or text.count(",") == 2):
        parts = text.split(",")
    one_or_two = table.delimiter != ";" and re.fullmatch(r"[1-9]\d*,\d+", text)
    if (
        not one_or_two
        and len(parts) <= 3
        and all(re.fullmatch(r"\d*[.,]?\d+(e[-+]?\d\d?)?", part) for part in parts)
    ):
        spacing = tuple(float(part.replace(",", ".")) for part in parts)
        if min(spacing) > 0:
            return spacing
    raise InputError(
        f"{table.where(row)}: {column} is {row[column]!r}. Write mm per axis, such as 0.7 0.7 3."
    )


class _CaseTable(Table):
    def where(self, row: Row) -> str:
        return f"Case {row[_ID]}"


def prepare_cases(given: Iterable[Case], has_series: bool = False) -> list[Case]:
    """The cases with ids, the same covariates, their channels in one order, and label maps set apart."""
    if not (cases := list(given)) or not all(isinstance(case, Case) for case in cases):
        raise InputError("Give a list of cases, each as Case(scan, target).")
    blank = dict.fromkeys((name for case in cases for name in case.cells), "")
    cases = [
        replace(case, id=case.id or f"{number:0{len(str(len(cases) - 1))}}", cells=blank | dict(case.cells))
        for number, case in enumerate(cases)
    ]
    if repeated := [name for name, count in Counter(case.id for case in cases).items() if count > 1]:
        raise InputError(f"Several cases have the id {repeated[0]!r}. Give each its own, or give none.")
    cases = [_with_label_map(_in_order_of(case, case if has_series else cases[0])) for case in cases]
    if odd := [case.id for case in cases if (case.segmentation is None) != (cases[0].segmentation is None)]:
        raise InputError(f"Only one of the cases {cases[0].id} and {odd[0]} has a label map. Give each one.")
    return cases


def manifest_of(given: Iterable[Case], patient_column: str | None, has_series: bool = False) -> Manifest:
    """A row for each case, with its covariates and its target."""
    cases = prepare_cases(given, has_series)
    targets = [_target_cells(case.target) for case in cases]
    free = dict.fromkeys((column for cells in targets for column in cells), "")
    rows = [Row(n, {**case.cells, **free, **targets[n], _ID: case.id}) for n, case in enumerate(cases)]
    table = _CaseTable(Path("The list of cases"), list(rows[0].cells), rows)
    found = find_roles(table, {*free}, patient_column)
    read = ("split",) if any(case.patient for case in cases) and not patient_column else ("split", "patient")
    return Manifest(table, [_ID], {role: found[role] for role in read if role in found}, list(free), cases)


def _in_order_of(case: Case, first: Case) -> Case:
    """`case` with its scans in the order of the first case's, and with absolute paths."""
    scans = [scan.absolute() if isinstance(scan, Path) else scan for scan in (case.scan, *case.channels)]
    if set(case.channel_names) != set(first.channel_names) or len(case.channels) != len(first.channels):
        raise InputError(
            f"The cases {first.id} and {case.id} have different scans. Give each the same ones, "
            "or name them as series."
        )
    scan, *channels = [scans[case.channel_names.index(name)] for name in first.channel_names] or scans
    return replace(case, scan=scan, channels=tuple(channels), channel_names=first.channel_names)


def _with_label_map(case: Case) -> Case:
    target = case.target
    if isinstance(target, Scan):
        return replace(case, target=None, segmentation=target)
    if isinstance(target, Path) or (isinstance(target, str) and _names_label_map(target)):
        return replace(case, target=None, segmentation=Path(target).absolute())
    if getattr(target, "ndim", 0) < 2:
        return case
    if isinstance(case.scan, np.ndarray):
        case = replace(case, scan=Scan.from_array(case.scan, case.spacing), spacing=None)
    scan = case.scan if isinstance(case.scan, Scan) else Scan.read(case.scan)
    try:
        return replace(case, target=None, segmentation=scan.like(target))
    except InputError as error:
        raise InputError(f"Case {case.id}: {error}") from error


def _names_label_map(text: str) -> bool:
    """A bare word is a class, even if a folder has that name."""
    return is_scan_name(text) or (len(Path(text).parts) > 1 and Path(text).exists())


def _target_cells(target: Any) -> dict[str, str]:
    if isinstance(target, Mapping):
        return {str(name): as_cell(value) for name, value in target.items()}
    if not (isinstance(target, list | tuple | set) or getattr(target, "ndim", 0) == 1):
        return {} if target is None else {"target": as_cell(target)}
    if all(isinstance(name, str) for name in target):
        return {"target": repr(sorted(map(str, target)))}
    return {f"target_{index}": as_cell(value) for index, value in enumerate(target)}
