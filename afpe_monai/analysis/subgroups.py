"""Dividing cases by a column of the manifest, such as a site or an age."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from afpe_monai.data.cases import Case
from afpe_monai.data.folds import cells_of
from afpe_monai.data.sources.manifest import as_names
from afpe_monai.errors import InputError
from afpe_monai.tables import is_missing, parse_number

MOST_NUMBERS = 8  # A column with more different numbers is cut into quarters.
MOST_SUBGROUPS = 100
SPREADSHEET_ERROR = re.compile(r"#[A-Z].*[!?]|Err:\d+")
UNKNOWN = "(unknown)"


def subgroups_of(
    cases: Sequence[Case], columns: Sequence[str] | str | None
) -> dict[str, dict[str, list[int]]]:
    return {column: find_subgroups(column, cells_of(cases, column)) for column in as_names(columns) or ()}


def find_subgroups(column: str, cells: Sequence[str]) -> dict[str, list[int]]:
    """The rows of each subgroup. Spellings that differ in case, and equal numbers, are one.

    A spreadsheet's error is missing. So is any text in a column that is mostly numbers, and is cut.
    """
    numbers = {cell: parse_number(cell) for cell in cells if not is_missing(cell)}
    texts = list(numbers.values()).count(None)
    is_measure = len(set(numbers.values()) - {None}) > max(MOST_NUMBERS, texts)
    stray = [
        cell for cell, n in numbers.items() if n is None and (is_measure or SPREADSHEET_ERROR.fullmatch(cell))
    ]
    unknown = f"(unknown, or {', '.join(stray[:3])}{', …' * (len(stray) > 3)})" if stray else UNKNOWN
    numbers = {cell: number for cell, number in numbers.items() if cell not in stray}
    known = {row: cell for row, cell in enumerate(cells) if cell in numbers}
    keys = pd.Series({row: cell.casefold() for row, cell in known.items()})
    values = pd.Series({row: numbers[cell] for row, cell in known.items()}, dtype=float)
    if is_measure:
        keys = np.searchsorted(values.quantile([0.25, 0.5, 0.75], "lower"), values)
    elif values.notna().all():
        keys = values
    subgroups = {
        f"{own.min():g} to {own.max():g}" if is_measure else cells[own.index[0]]: own.index.tolist()
        for _, own in values.groupby(keys)
    }
    if len(subgroups) > MOST_SUBGROUPS:
        raise InputError(
            f"{column} has {len(subgroups)} different values, too many for subgroups. Merge some."
        )
    missing = [row for row in range(len(cells)) if row not in known]
    return subgroups | ({unknown: missing} if missing else {})
