"""Cases that were made in Python, read as the table that a manifest of them would be."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from afpe_monai.data.cases import Case, as_cell
from afpe_monai.data.scan import Scan
from afpe_monai.data.sources.columns import Manifest, find_roles
from afpe_monai.data.sources.paths import is_scan_name
from afpe_monai.errors import InputError
from afpe_monai.tables import Row, Table

_ID = "id of the case"


class _CaseTable(Table):
    def where(self, row: Row) -> str:
        return f"Case {row[_ID]}"


def prepare_cases(given: Iterable[Case]) -> list[Case]:
    """The cases with ids, the same covariates, their scans in one order, and label maps set apart."""
    if not (cases := list(given)) or not all(isinstance(case, Case) for case in cases):
        raise InputError("Give a list of cases, each as Case(scan, target).")
    blank = dict.fromkeys((name for case in cases for name in case.cells), "")
    cases = [
        replace(case, id=case.id or f"{number:0{len(str(len(cases) - 1))}}", cells=blank | dict(case.cells))
        for number, case in enumerate(cases)
    ]
    if repeated := [name for name, count in Counter(case.id for case in cases).items() if count > 1]:
        raise InputError(f"Several cases have the id {repeated[0]!r}. Give each its own, or give none.")
    cases = [_with_label_map(_in_order_of(case, cases[0])) for case in cases]
    if odd := [case.id for case in cases if (case.segmentation is None) != (cases[0].segmentation is None)]:
        raise InputError(f"Only one of the cases {cases[0].id} and {odd[0]} has a label map. Give each one.")
    return cases


def manifest_of(given: Iterable[Case], patient_column: str | None) -> Manifest:
    """A row for each case, with its covariates and its target."""
    cases = prepare_cases(given)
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
        raise InputError(f"The cases {first.id} and {case.id} have different scans. Give each the same ones.")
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
