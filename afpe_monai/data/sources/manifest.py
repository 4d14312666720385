"""A user's own data, listed in a table or a Decathlon-style JSON file."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.sources.columns import Manifest, open_manifest
from afpe_monai.data.sources.paths import Files, portable
from afpe_monai.data.sources.problems import Problems
from afpe_monai.data.sources.splitting import read_split_name, split_by_patient
from afpe_monai.data.sources.targets import find_targets
from afpe_monai.errors import InputError
from afpe_monai.tables import Row, Table, is_missing
from afpe_monai.tasks import Regression, Task
from afpe_monai.tasks.cells import Meanings, warn_unused

logger = logging.getLogger(__name__)

_Readers = dict[str, Callable[[Row], Any]]


def read_manifest(
    path: Path,
    *,
    default_kind: str,
    seed: int,
    targets: Sequence[str] | None = None,
    task: Task | str | None = None,
    needs_targets: bool = True,
    blank: str | None = None,
    uncertain: str | None = None,
    channels: Sequence[str] | None = None,
    patient_column: str | None = None,
) -> Cohort:
    """Read a manifest (see docs/reference/data.md) without opening any image.

    Args:
        path: A CSV file, a workbook, or a Decathlon-style `.json`.
        default_kind: The kind of task to take where the targets fit several.
        seed: Seeds whatever part of the split the manifest leaves open.
        targets: The columns to predict, where that is not clear.
        task: The kind of task; or a trained bundle's task, to read the targets in its order.
        needs_targets: False where the caller computes the targets itself.
        blank: What an empty cell means among findings: "unknown" (the default), "negative" or "positive".
        uncertain: The same for -1.
        channels: The columns that hold a case's images, in order.
        patient_column: As in `load_cohort`.
    """
    targets, meanings = as_names(targets), Meanings(blank, uncertain)
    manifest = open_manifest(
        path,
        as_names(channels),
        targets,
        labelled=True,
        label_is_value=not needs_targets,
        patient_column=patient_column,
    )
    problems = Problems()
    found_task: Task = Regression(())
    readers = _labelled_readers(manifest)
    if needs_targets:
        with problems.collect():
            found = find_targets(manifest, targets, default_kind, task, meanings)
            manifest, found_task, readers["target"] = (
                replace(manifest, table=found.table),
                found.task,
                found.read,
            )
    else:
        stated_task = isinstance(task, str) and task
        warn_unused("the targets are not listed", targets=targets, task=stated_task, **vars(meanings))
    listed = _list_cases(path, manifest, readers, problems)
    column, trained = manifest.roles.get("group"), isinstance(task, Task)
    cohort = split_by_patient(path.stem, found_task, listed, seed, column, patient_column, trained=trained)
    return replace(cohort, tables=(path,))


def read_segmented(
    path: Path, channels: Sequence[str] | None, patient_column: str | None
) -> tuple[Manifest, list[tuple[str | None, Case]]]:
    """A manifest with label maps to learn, and each of its cases after its split, if one is listed."""
    manifest = open_manifest(
        path,
        as_names(channels),
        (),
        labelled=True,
        label_is_value=True,
        segmented=True,
        patient_column=patient_column,
    )
    if mask := manifest.roles.pop("mask", None):
        logger.warning("%s: the column %s is not used. A segmentation sees the whole scan.", path.name, mask)
    manifest.roles.pop("label", None)
    label_maps = Files(manifest.table, manifest.roles["segmentation"], search=False)
    readers = _labelled_readers(manifest) | {"segmentation": label_maps.existing}
    return manifest, _list_cases(path, manifest, readers, Problems())


def _labelled_readers(manifest: Manifest) -> _Readers:
    readers = _readers(manifest, Files.existing) | {"cells": lambda row: row.cells}
    if split_column := manifest.roles.get("split"):
        readers["split"] = partial(read_split_name, manifest.table, column=split_column)
    return readers


def _list_cases(
    path: Path, manifest: Manifest, readers: _Readers, problems: Problems
) -> list[tuple[str | None, Case]]:
    listed = []
    lines: dict[tuple[Any, ...], int] = {}
    for row, split, case in _read_rows(manifest, readers, problems):
        if (first := lines.setdefault(_identity(case), row.line)) != row.line:
            mend = ", or if each row names one finding, give --task multilabel" * ("target" in readers)
            problems.append(
                f"{manifest.table.where(row)}: {case.id} is listed twice (also at {first}). Remove one{mend}."
            )
        listed.append((split, case))
    problems.raise_if_any(path)
    return listed


def read_unlabelled(path: Path, channels: Sequence[str] | None, *, label_is_value: bool) -> list[Case]:
    """A manifest's cases in its order, whether or not their files exist. Labels and splits are ignored."""
    manifest = open_manifest(path, as_names(channels), (), labelled=False, label_is_value=label_is_value)
    problems = Problems()
    cases: dict[str, Case] = {}
    for row, _, case in _read_rows(manifest, _readers(manifest, Files.listed), problems):
        if vars(cases.setdefault(case.id, case)) != vars(case):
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
    """What reads each of a case's fields, but for its id and target."""
    table, roles = manifest.table, manifest.roles
    first, *others = (Files(table, column, search=True) for column in manifest.images)
    readers: _Readers = {"scan": partial(locate, first)}
    readers["channels"] = lambda row: tuple(locate(files, row) for files in others)
    if "mask" in roles:
        masks = Files(table, roles["mask"], search=False)  # A search by id might find the image.
        readers["mask"] = lambda row: locate(masks, row) if row[roles["mask"]] else None
    for role, read in (("group", _read_patient), ("label", _read_mask_label), ("spacing", _read_spacing)):
        if role in roles:
            readers["patient" if role == "group" else role] = partial(read, table, column=roles[role])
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
        case = Case(id=name if fields.get("label") is None else f"{name}#{fields['label']}", **fields)
        if len({case.scan, *case.channels}) < len(manifest.images):
            problems.append(f"{manifest.table.where(row)}: two channels are the same file. Correct a path.")
        yield row, split, case


def _identity(case: Case) -> tuple[Any, ...]:
    return case.scan, case.channels, case.mask, case.label


def _names(manifest: Manifest) -> list[str]:
    """Each row's image as listed, followed by any channel or mask of which that image has several."""
    table, (first, *others) = manifest.table, manifest.images
    names = [unicodedata.normalize("NFC", portable(row[first])) or table.where(row) for row in table.rows]
    for column in filter(None, (*others, manifest.roles.get("mask"))):
        pairs = [(name, portable(row[column])) for name, row in zip(names, table.rows, strict=True)]
        files_of = defaultdict(set)
        for name, file in pairs:
            files_of[name].add(file)
        names = [f"{name}#{file}" if file and len(files_of[name]) > 1 else name for name, file in pairs]
    return names


def _read_patient(table: Table, row: Row, column: str) -> str | None:
    return None if is_missing(row[column]) else row[column]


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
