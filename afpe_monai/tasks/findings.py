"""Reading findings: from a column for each, or from one column that lists them by name."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from afpe_monai.errors import InputError
from afpe_monai.tables import Row, Table, is_missing, parse_number
from afpe_monai.tasks.cells import (
    MEANINGS,
    Meanings,
    are_marks,
    as_flag,
    class_key,
    distinct_names,
    is_uncertain,
    known_cells,
    read_flag,
    warn_of_lone_names,
    warn_unused,
)

logger = logging.getLogger(__name__)

TargetReader = Callable[[Row], tuple[float, ...]]

NO_FINDING = "No finding"
_NO_FINDING_KEYS = ("nofinding", "nofindings", "none")
_SEPARATOR = re.compile(r"[|;\r\n]")
_BRACKETED = re.compile(r"\[.*\]|\{.*\}", re.DOTALL)


def means_no_finding(name: str) -> bool:
    return class_key(name) in _NO_FINDING_KEYS


def has_lists(values: Iterable[str]) -> bool:
    """Whether some cells are surely lists. One name may hold a comma, as "Carcinoma, squamous" does."""
    cells = set(values)
    alone = set(map(class_key, cells))
    uses = Counter(class_key(name) for cell in cells for name in _SEPARATOR.split(cell))
    shared = {key for key, count in uses.items() if count > 1}

    def is_list(cell: str) -> bool:
        if "|" in cell or (_BRACKETED.fullmatch(cell) and re.search("['\"]", cell)):
            return True
        if len(names := _SEPARATOR.split(cell)) > 1:
            return _count_among(names, alone) >= 1 and _count_among(names, shared) >= 2
        return parse_number(cell) is None and _count_among(cell.split(","), alone) >= 2

    return any(map(is_list, cells))


def names_findings(table: Table, columns: Sequence[str]) -> bool:
    """Whether `columns` are a single one of names, and not one of 0 and 1 for each finding."""
    values = known_cells(table, columns) if len(columns) == 1 else []
    return bool(values) and (has_lists(values) or not are_marks(values))


def split_lists(table: Table, column: str, known: Sequence[str] = ()) -> dict[str, list[str]]:
    """The names in each of a column's cells. `known` names help to tell what a comma is."""
    lists = {cell: _split(cell) for cell in known_cells(table, [column])}
    pieces = {piece for names in lists.values() for piece in names}
    whole, alone = set(map(class_key, known)), set(map(class_key, (*pieces, *known)))
    if all(len(names) <= 1 and not _BRACKETED.fullmatch(cell) for cell, names in lists.items()) or any(
        _count_among(piece.split(","), alone) >= 2 for piece in pieces
    ):
        return {
            cell: [n for piece in names for n in ([piece] if class_key(piece) in whole else _parts(piece))]
            for cell, names in lists.items()
        }
    return lists


def find_findings(table: Table, column: str) -> tuple[str, ...]:
    lists = split_lists(table, column)
    names = [name for cell in known_cells(table, [column]) for name in lists[cell]]
    if not (names := [name for name in names if not means_no_finding(name)]):
        raise InputError(f"{table.path}: {column} names no finding. Training needs one or more.")
    warn_of_lone_names(table, "finding", names)
    return distinct_names(names)


def list_reader(table: Table, column: str, outputs: Sequence[str], meanings: Meanings) -> TargetReader:
    """Reads cells that name the findings that are present. The others are absent."""
    lists, keys = split_lists(table, column, outputs), list(map(class_key, outputs))
    listed = distinct_names([name for names in lists.values() for name in names])
    if unknown := ", ".join(n for n in listed if class_key(n) not in keys and not means_no_finding(n)):
        if not any(class_key(name) in keys for name in listed):
            raise InputError(f"{table.path}: {column} names none of the findings {', '.join(outputs)}.")
        logger.warning(
            "%s: the bundle does not predict %s. If it does under another name, use that: %s.",
            *(table.path.name, unknown, ", ".join(outputs)),
        )
    if meanings.blank == "positive":
        raise InputError(
            f"An empty list under {column} cannot be positive. Give --blank negative or unknown."
        )
    warn_unused(f"{column} lists findings by name", uncertain=meanings.uncertain)
    unlisted = _read_unmarked(
        table, Counter(r[column] for r in table.rows if is_missing(r[column])), meanings
    )

    def read(row: Row) -> tuple[float, ...]:
        if math.isnan(unlisted.get(row[column], 0)):
            return (math.nan,) * len(keys)
        names = lists.get(row[column]) or [NO_FINDING]
        if len(set(map(means_no_finding, names))) > 1:
            raise InputError(f"{table.where(row)}: this case has both {' and '.join(names)}. Remove one.")
        present = _NO_FINDING_KEYS if means_no_finding(names[0]) else set(map(class_key, names))
        return tuple(float(key in present) for key in keys)

    if not any(not names or any(map(means_no_finding, names)) for names in lists.values()):
        everywhere = set.intersection(*(set(map(class_key, names)) for names in lists.values()), set(keys))
        if 0 not in unlisted.values():
            always = [name for name, key in zip(outputs, keys, strict=True) if key in everywhere]
            warn_of_positives_only(table.path.name, always, "blank" if "" in unlisted else None)
    return read


def column_reader(table: Table, columns: Sequence[str], meanings: Meanings) -> TargetReader:
    """Reads a cell for each finding."""
    cells = {column: Counter(row[column] for row in table.rows) for column in columns}
    unmarked = _read_unmarked(table, sum(cells.values(), Counter()), meanings)
    if not any(map(is_uncertain, unmarked)):
        warn_unused("no finding is -1", uncertain=meanings.uncertain)

    by_mend: dict[str | None, list[str]] = {}
    for column, texts in cells.items():
        values = {unmarked.get(text, as_flag(text)) for text in texts}
        if 1 in values and 0 not in values:
            mend = "blank" if "" in texts else "uncertain" if any(map(is_uncertain, texts)) else None
            by_mend.setdefault(mend, []).append(column)
    for mend, findings in by_mend.items():
        warn_of_positives_only(table.path.name, findings, mend)

    return lambda row: tuple(
        unmarked[row[column]] if row[column] in unmarked else read_flag(table, row, column)
        for column in columns
    )


def warn_of_positives_only(source: str, findings: Sequence[str], setting: str | None) -> None:
    """Name findings without a negative case, and the `setting` that would give them some."""
    if findings:
        cell = "an empty cell" if setting == "blank" else "-1"
        mend = f"If {cell} means absent, give --{setting} negative" if setting else "Mark where it is absent"
        logger.warning(
            "%s: nothing can be learned or scored for a finding with only positive cases: %s. %s.",
            *(source, ", ".join(findings), mend),
        )


def _read_unmarked(table: Table, cells: Counter[str], meanings: Meanings) -> dict[str, float]:
    """The value of each spelling of blank, NA and -1 among `cells`. The log has the count of each."""
    if "" not in cells:
        warn_unused("no cell of the findings is empty", blank=meanings.blank)
    values: dict[str, float] = {}
    for what, setting, meaning, texts in (
        ("empty", "blank", meanings.blank, [text for text in cells if not text]),
        ("-1", "uncertain", meanings.uncertain, list(filter(is_uncertain, cells))),
        ("NA", None, "unknown", list(filter(is_missing, filter(None, cells)))),
    ):
        values |= dict.fromkeys(texts, MEANINGS[meaning or "unknown"])
        counted = f"{table.path.name}: {sum(cells[text] for text in texts):,} {what} cell(s) count as"
        if texts and meaning:
            logger.info("%s %s.", counted, meaning)
        elif texts:
            logger.warning("%s unknown. If they mean absent, give --%s negative.", counted, setting)
    return values


def _split(cell: str) -> list[str]:
    if not _BRACKETED.fullmatch(cell):
        return [name for piece in _SEPARATOR.split(cell) if (name := piece.strip())]
    quoted = [single or double for single, double in re.findall(r"'([^']+)'|\"([^\"]+)\"", cell)]
    return [name.strip() for name in quoted] or _parts(cell[1:-1])


def _parts(text: str) -> list[str]:
    return [name for part in text.split(",") if (name := part.strip())]


def _count_among(names: Iterable[str], keys: set[str]) -> int:
    return len({class_key(name.strip()) for name in names} & keys)
