"""From a manifest's rows to cases."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from afpe_monai.data.cases import Case
from afpe_monai.data.sources.columns import Manifest, open_manifest
from afpe_monai.data.sources.labels import TargetReader
from afpe_monai.data.sources.paths import Files, portable
from afpe_monai.data.sources.problems import Problems
from afpe_monai.data.sources.splitting import Listed, read_split_name
from afpe_monai.errors import InputError
from afpe_monai.tables import Row, Table, is_missing

logger = logging.getLogger(__name__)

_Readers = dict[str, Callable[[Row], Any]]  # What reads each of a case's fields from its row.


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
            mend = ", or if each row names one finding, give --task multilabel" * bool(read_target)
            problems.append(
                f"{manifest.table.where(row)}: {case.id} is listed twice (also at {first}). Remove one{mend}."
            )
        listed.append((split, replace(case, cells=case.cells if manifest.cases else row.cells)))
    problems.raise_if_any(manifest.table.path)
    return listed


def read_unlabelled(path: Path, channels: Sequence[str] | None, *, label_is_value: bool) -> list[Case]:
    """A manifest's cases in its order, whether or not their files exist. Labels and splits are ignored."""
    manifest = open_manifest(path, as_names(channels), labelled=False, label_is_value=label_is_value)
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
    table, roles = manifest.table, manifest.roles
    cells = {"patient": _read_patient, "label": _read_mask_label, "spacing": _read_spacing}
    readers: _Readers = {f: partial(read, table, column=roles[f]) for f, read in cells.items() if f in roles}
    if manifest.cases:
        return readers
    first, *others = (Files(table, column, search=True) for column in manifest.images)
    readers["scan"] = partial(locate, first)
    readers["channels"] = lambda row: tuple(locate(files, row) for files in others)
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
        if len({case.scan, *case.channels}) < len(manifest.images):
            problems.append(f"{manifest.table.where(row)}: two channels are the same file. Correct a path.")
        yield row, split, case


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
