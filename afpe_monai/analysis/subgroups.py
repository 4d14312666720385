"""The main score within each value of a column of the manifest, such as a site."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from afpe_monai.analysis.bootstrap import Resampler, bootstrap, count_units
from afpe_monai.analysis.clinical import Findings
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.data.cases import Case
from afpe_monai.data.folds import cells_of
from afpe_monai.data.sources.manifest import as_names
from afpe_monai.errors import InputError
from afpe_monai.tables import is_missing, parse_number

MOST_NUMBERS = 8  # A column with more different numbers is cut into quarters.
MOST_SUBGROUPS = 100
FEW_UNITS = 30
SPREADSHEET_ERROR = re.compile(r"#[A-Z].*[!?]|Err:\d+")
UNKNOWN = "(unknown)"


def subgroups_of(
    cases: Sequence[Case], columns: Sequence[str] | str | None
) -> dict[str, dict[str, list[int]]]:
    return {column: find_subgroups(column, cells_of(cases, column)) for column in as_names(columns) or ()}


def find_subgroups(column: str, cells: Sequence[str]) -> dict[str, list[int]]:
    """The rows of each subgroup. Spellings that differ in case, and equal numbers, are one.

    A spreadsheet's error is missing. So is any text among more than `MOST_NUMBERS` different numbers.
    """
    numbers = {cell: parse_number(cell) for cell in cells if not is_missing(cell)}
    is_measure = len(set(numbers.values()) - {None}) > MOST_NUMBERS
    stray = [
        cell for cell, n in numbers.items() if n is None and (is_measure or SPREADSHEET_ERROR.fullmatch(cell))
    ]
    unknown = f"(unknown, or {', '.join(stray[:3])}{', …' * (len(stray) > 3)})" if stray else UNKNOWN
    numbers = {cell: number for cell, number in numbers.items() if cell not in stray}
    values = np.array([numbers[cell] for cell in cells if cell in numbers], float)
    is_numeric = bool(len(values)) and np.isfinite(values).all()
    edges = np.unique(np.quantile(values, [0.25, 0.5, 0.75], method="lower") if is_numeric else [])
    is_cut = is_numeric and len(np.unique(values)) > MOST_NUMBERS
    rows: dict[object, list[int]] = defaultdict(list)
    for row, cell in enumerate(cells):
        if cell in numbers:
            number = numbers[cell] or 0
            rows[edges.searchsorted(number) if is_cut else number if is_numeric else cell.casefold()].append(
                row
            )
    if len(rows) > MOST_SUBGROUPS:
        raise InputError(f"{column} has {len(rows)} different values, too many for subgroups. Merge some.")

    def name(own: list[int]) -> str:
        if not is_cut:
            return cells[own[0]]
        inside = np.array([numbers[cells[row]] for row in own], float)
        return f"{inside.min():g} to {inside.max():g}"

    missing = [row for row, cell in enumerate(cells) if cell not in numbers]
    named = {name(rows[key]): rows[key] for key in sorted(rows)}  # type: ignore[type-var]
    return named | ({unknown: missing} if missing else {})


def add_subgroups(
    findings: Findings,
    cases: Predictions,
    metric: str,
    columns: Mapping[str, Mapping[str, Sequence[int]]],
    resample: Resampler,
    case_names: Mapping[str, str],
) -> None:
    rows = {}
    for column, subgroups in columns.items():
        for name, own in subgroups.items():
            part = cases.take(own)
            estimate = bootstrap(part, resamples=resample.resamples, seed=resample.seed)[metric]
            units = count_units(part)
            label = case_names.get(name, name) if name in (part.ids[0], *(part.groups or ())[:1]) else name
            rows[f"{column}: {label}"] = {
                "cases": len(own),
                "patients": units,
                metric: estimate,
                "remark": "small" * (units < FEW_UNITS),
            }
    note = f"One with fewer than {FEW_UNITS} patients is marked as small."
    findings.add_table("subgroups", "Subgroups", "subgroup", rows, note)
