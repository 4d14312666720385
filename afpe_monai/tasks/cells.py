"""Reading labels from a table's cells, in the spellings that people use."""

import logging
import math
import re
from collections import Counter
from collections.abc import Sequence

from afpe_monai.errors import InputError
from afpe_monai.tables import Row, Table, is_missing, name_key, parse_number

logger = logging.getLogger(__name__)

_FLAGS = {
    **dict.fromkeys(("1", "1.0", "yes", "y", "true"), 1.0),
    **dict.fromkeys(("0", "0.0", "no", "n", "false"), 0.0),
}
_HYPHEN_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d]{2})-(?=[^\W\d]{2})")
MAX_UNEXPLAINED_CLASSES = 20


def read_flag(table: Table, row: Row, column: str) -> float:
    """The cell as 1 or 0, or NaN where it is unknown."""
    if (flag := as_flag(row[column])) is not None:
        return flag
    if is_missing(row[column]):
        return math.nan
    raise InputError(f"{table.where(row)}: {column} is {row[column]!r}. Write 1, 0, or nothing for unknown.")


def known_cells(table: Table, columns: Sequence[str]) -> list[str]:
    return [row[column] for row in table.rows for column in columns if not is_missing(row[column])]


def as_flag(text: str) -> float | None:
    if (flag := _FLAGS.get(text.lower())) is not None:
        return flag
    return number if (number := parse_number(text)) in (0, 1) else None


def class_key(text: str) -> str:
    """What the spellings of one class have in common."""
    number = parse_number(text)
    if number is not None and number.is_integer():
        return str(int(number))
    return name_key(_HYPHEN_BETWEEN_WORDS.sub("", text))


def find_classes(table: Table, column: str, values: list[str]) -> tuple[str, ...]:
    """Each class in its commonest spelling: numbers in rising order, then names in alphabetical order."""
    counts = Counter(values)
    spellings: dict[str, str] = {}
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        key = class_key(value)
        spellings.setdefault(key, value if parse_number(value) is None else key)
    if len(spellings) < 2:
        raise InputError(
            f"{table.path}: {column} holds only the class {values[0]!r}. Training needs two or more."
        )
    if joined := [value for value in counts if "|" in value]:
        raise InputError(f"{table.path}: {column} joins labels, as in {joined[0]!r}. Give each a 0/1 column.")
    if len(spellings) > max(MAX_UNEXPLAINED_CLASSES, len(values) / 2):
        raise InputError(
            f"{table.path}: {column} has {len(spellings)} values in {len(values)} rows: too many classes. "
            "Write measurements as plain numbers, or name another column with --targets."
        )
    sizes = Counter(map(class_key, values))
    if lone := [spellings[key] for key in spellings if sizes[key] == 1]:
        logger.warning(
            "%s: only one row has the class %s. Check its spelling.", table.path.name, ", ".join(lone)
        )
    order = sorted(spellings, key=lambda key: (parse_number(key) is None, parse_number(key) or 0, key))
    return tuple(spellings[key] for key in order)
