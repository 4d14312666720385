"""Reading labels from a table's cells, in the spellings that people use."""

import logging
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from afpe_monai.errors import InputError, unknown_name
from afpe_monai.tables import Row, Table, is_missing, name_key, parse_number

logger = logging.getLogger(__name__)

UNCERTAIN = -1
MEANINGS = {"unknown": math.nan, "negative": 0.0, "positive": 1.0}
_FLAGS = {**dict.fromkeys(("yes", "y", "true"), 1.0), **dict.fromkeys(("no", "n", "false"), 0.0)}
# These are good names for two classes too, so they do not make a finding of a lone column.
_VERDICTS = {
    **dict.fromkeys(("positive", "pos", "present"), 1.0),
    **dict.fromkeys(("negative", "neg", "absent"), 0.0),
}
# A hyphen between words, or a full stop after the last.
_PUNCTUATION = re.compile(r"(?<=[^\W\d]{2})(?:-(?=[^\W\d]{2})|\.\Z)")


@dataclass(frozen=True)
class Meanings:
    """What the user says an empty cell and -1 mean among findings: one of `MEANINGS`, or `None`."""

    blank: str | None = None
    uncertain: str | None = None

    def __post_init__(self) -> None:
        for setting, meaning in vars(self).items():
            if meaning not in (None, *MEANINGS):
                raise unknown_name(f"value of --{setting}", meaning, MEANINGS)


def warn_unused(reason: str, **settings: object) -> None:
    """Name those of `settings` that are stated."""
    for name, value in settings.items():
        if value:
            logger.warning("--%s has no effect: %s.", name, reason)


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


def class_key(text: str) -> str:
    """What the spellings of one class have in common."""
    number = parse_number(text)
    if number is not None and number.is_integer():
        return str(int(number))
    return name_key(_PUNCTUATION.sub("", text))


def distinct_names(values: Sequence[str]) -> tuple[str, ...]:
    """Each name in its commonest spelling: numbers in rising order, then words in alphabetical order."""
    counts = Counter(values)
    spellings: dict[str, str] = {}
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        key = class_key(value)
        spellings.setdefault(key, value if parse_number(value) is None else key)
    order = sorted(spellings, key=lambda key: (parse_number(key) is None, parse_number(key) or 0, key))
    return tuple(spellings[key] for key in order)


def warn_of_lone_names(table: Table, what: str, values: Sequence[str]) -> None:
    sizes = Counter(map(class_key, values))
    if lone := ", ".join(name for name in distinct_names(values) if sizes[class_key(name)] == 1):
        logger.warning("%s: only one row has the %s %s. Check its spelling.", table.path.name, what, lone)


def find_classes(table: Table, column: str) -> tuple[str, ...]:
    """The classes in a column. Several spellings of yes and no are the two classes "no" and "yes"."""
    values = known_cells(table, [column])
    classes = distinct_names(values)
    flags = {name: flag for name in classes if (flag := as_flag(name)) is not None}
    if len(set(flags.values())) < len(flags):
        if len(flags) < len(classes):
            logger.warning(
                "%s: %s are separate classes, as %s holds more than yes and no. Spell each class one way.",
                *(table.path.name, ", ".join(flags), column),
            )
        else:
            logger.info("%s: %s are read as no and yes.", table.path.name, ", ".join(classes))
            values = ["yes" if as_flag(value) else "no" for value in values]
            classes = distinct_names(values)
    if len(classes) < 2:
        raise InputError(
            f"{table.path}: {column} holds only the class {values[0]!r}. Training needs two or more."
        )
    warn_of_lone_names(table, "class", values)
    return classes
