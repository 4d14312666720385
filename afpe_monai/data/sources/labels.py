"""Reading classes and findings from a table's cells, in the spellings that people use."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from afpe_monai.errors import InputError, caveat, unknown_name
from afpe_monai.tables import Row, Table, class_key, is_missing, parse_number

logger = logging.getLogger(__name__)

UNCERTAIN = -1
MEANINGS = {"unknown": math.nan, "negative": 0.0, "positive": 1.0}
_FLAGS = {**dict.fromkeys(("yes", "y", "true"), 1.0), **dict.fromkeys(("no", "n", "false"), 0.0)}
# These are good names for two classes too, so they do not make a finding of a lone column.
_VERDICTS = {
    **dict.fromkeys(("positive", "pos", "present"), 1.0),
    **dict.fromkeys(("negative", "neg", "absent"), 0.0),
}
NO_FINDING = "No finding"
_NO_FINDING_KEYS = ("nofinding", "nofindings", "none")
_SEPARATOR = re.compile(r"[|;\r\n]")
_BRACKETED = re.compile(r"\[.*\]|\{.*\}", re.DOTALL)

TargetReader = Callable[[Row], tuple[float, ...]]


@dataclass(frozen=True)
class Meanings:
    """What the user says an empty cell and -1 mean among findings: one of `MEANINGS`, or `None`."""

    blank: str | None = None
    uncertain: str | None = None

    def __post_init__(self) -> None:
        for setting, meaning in vars(self).items():
            if meaning not in (None, *MEANINGS):
                raise unknown_name(f"value of --{setting}", meaning, MEANINGS)


def read_flag(table: Table, row: Row, column: str) -> float:
    """The cell as 1 or 0, or NaN where it is unknown."""
    if (flag := as_flag(row[column])) is not None:
        return flag
    if is_missing(row[column]):
        return math.nan
    raise InputError(f"{table.where(row)}: {column} is {row[column]!r}. Write 1, 0, or nothing for unknown.")


def known_cells(table: Table, columns: Sequence[str]) -> list[str]:
    return [row[column] for row in table.rows for column in columns if not is_missing(row[column])]


@lru_cache(maxsize=1024)  # A table of findings has millions of cells, and few spellings.
def as_flag(text: str) -> float | None:
    flag = (_FLAGS | _VERDICTS).get(text.lower(), parse_number(text))
    return flag if flag in (0, 1) else None


def is_verdict(text: str) -> bool:
    return text.lower() in _VERDICTS


@lru_cache(maxsize=1024)
def is_uncertain(text: str) -> bool:
    return parse_number(text) == UNCERTAIN


def is_mark(text: str) -> bool:
    """Whether a cell says present, absent or uncertain."""
    return as_flag(text) is not None or is_uncertain(text)


def are_marks(values: Sequence[str]) -> bool:
    """Mostly is enough: a stray 2 must be reported as a bad cell, not turn findings into measurements."""
    others = [value for value in values if not is_mark(value)]
    if any((parse_number(value) or 0) < UNCERTAIN for value in others):  # Then -1 is a step of a scale.
        others += filter(is_uncertain, values)
    return len(others) < len(values) / 2 and all((parse_number(v) or 0.0).is_integer() for v in others)


def distinct_names(values: Sequence[str]) -> tuple[str, ...]:
    """Each name in its commonest spelling: numbers in rising order, then words in alphabetical order."""
    counts = Counter(values)
    spellings: dict[str, str] = {}
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        key = class_key(value)
        spellings.setdefault(key, value if parse_number(value) is None else key)
    order = sorted(spellings, key=lambda key: (parse_number(key) is None, parse_number(key) or 0, key))
    return tuple(spellings[key] for key in order)


def warn_of_lone_names(what: str, values: Sequence[str]) -> None:
    sizes = Counter(map(class_key, values))
    if lone := ", ".join(name for name in distinct_names(values) if sizes[class_key(name)] == 1):
        caveat(f"In the labels, only one row has the {what} {lone}.", "Check its spelling.")


def find_classes(table: Table, column: str) -> tuple[str, ...]:
    """The classes in a column. Several spellings of yes and no are the two classes "no" and "yes"."""
    values = known_cells(table, [column])
    classes = distinct_names(values)
    flags = {name: flag for name in classes if (flag := as_flag(name)) is not None}
    if len(set(flags.values())) < len(flags):
        if len(flags) < len(classes):
            doubt = f"{', '.join(flags)} are separate classes, as {column} holds more than yes and no."
            caveat(doubt, "Spell each class one way.")
        else:
            logger.info("%s: %s are read as no and yes.", table.path.name, ", ".join(classes))
            values = ["yes" if as_flag(value) else "no" for value in values]
            classes = distinct_names(values)
    if len(classes) < 2:
        raise InputError(
            f"{table.path}: {column} holds only the class {values[0]!r}. Training needs two or more."
        )
    warn_of_lone_names("class", values)
    return classes


def class_reader(table: Table, column: str, outputs: Sequence[str]) -> TargetReader:
    """Reads a class's name, as a one-hot target."""
    indices = {text: class_index(text, outputs) for text in {row[column] for row in table.rows}}

    def read(row: Row) -> tuple[float, ...]:
        if (found := indices[row[column]]) is not None:
            return tuple(float(index == found) for index in range(len(outputs)))
        if is_missing(row[column]):
            raise no_value(table, row, column)
        raise InputError(f"{table.where(row)}: unknown class {row[column]!r}. Known: {', '.join(outputs)}.")

    return read


def class_index(text: str, outputs: Sequence[str]) -> int | None:
    """Which class a cell names. Where the classes are a yes and a no, any spelling of those will do."""
    if (key := class_key(text)) in (keys := list(map(class_key, outputs))):
        return keys.index(key)
    flags = list(map(as_flag, outputs))
    return flags.index(flag) if flags in ([0, 1], [1, 0]) and (flag := as_flag(text)) is not None else None


def no_value(table: Table, row: Row, column: str) -> InputError:
    return InputError(f"{table.where(row)}: {column} has no value. Fill it in or remove the row.")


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
    warn_of_lone_names("finding", names)
    return distinct_names(names)


def list_reader(table: Table, column: str, outputs: Sequence[str], meanings: Meanings) -> TargetReader:
    """Reads cells that name the findings that are present. The others are absent."""
    lists, keys = split_lists(table, column, outputs), list(map(class_key, outputs))
    listed = distinct_names([name for names in lists.values() for name in names])
    if unknown := ", ".join(n for n in listed if class_key(n) not in keys and not means_no_finding(n)):
        if not any(class_key(name) in keys for name in listed):
            raise InputError(f"{table.path}: {column} names none of the findings {', '.join(outputs)}.")
        hint = f"If it does under another name, use that: {', '.join(outputs)}."
        caveat(f"The bundle does not predict {unknown}.", hint)
    if meanings.blank == "positive":
        raise InputError(
            f"An empty list under {column} cannot be positive. Give --blank negative or unknown."
        )
    unlisted = read_unmarked(Counter(r[column] for r in table.rows if is_missing(r[column])), meanings)

    def read(row: Row) -> tuple[float, ...]:
        if math.isnan(unlisted.get(row[column], 0)):
            return (math.nan,) * len(keys)
        names = lists.get(row[column]) or [NO_FINDING]
        if len(set(map(means_no_finding, names))) > 1:
            raise InputError(f"{table.where(row)}: this case has both {' and '.join(names)}. Remove one.")
        present = _NO_FINDING_KEYS if means_no_finding(names[0]) else set(map(class_key, names))
        return tuple(float(key in present) for key in keys)

    return read


def column_reader(table: Table, columns: Sequence[str], meanings: Meanings) -> TargetReader:
    """Reads a cell for each finding."""
    unmarked = read_unmarked(Counter(row[column] for row in table.rows for column in columns), meanings)
    return lambda row: tuple(
        unmarked[row[column]] if row[column] in unmarked else read_flag(table, row, column)
        for column in columns
    )


def read_unmarked(cells: Counter[str], meanings: Meanings) -> dict[str, float]:
    """The value of each spelling of blank, NA and -1 among `cells`. The log has the count of each."""
    values: dict[str, float] = {}
    for what, setting, meaning, texts in (
        ("empty", "blank", meanings.blank, [text for text in cells if not text]),
        ("-1", "uncertain", meanings.uncertain, list(filter(is_uncertain, cells))),
        ("NA", None, "unknown", list(filter(is_missing, filter(None, cells)))),
    ):
        values |= dict.fromkeys(texts, MEANINGS[meaning or "unknown"])
        counted = f"{sum(cells[text] for text in texts):,} {what} cell(s) count as"
        if texts and meaning:
            logger.info("%s %s.", counted, meaning)
        elif texts:
            caveat(f"{counted} unknown.", f"If they mean absent, give --{setting} negative.")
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
