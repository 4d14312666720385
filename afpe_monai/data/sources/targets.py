"""Finding the targets among a table's columns, and reading them."""

import logging
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from afpe_monai.errors import InputError
from afpe_monai.tables import Row, Table, is_missing, name_key
from afpe_monai.task import Task, TaskKind

logger = logging.getLogger(__name__)

_FLAGS = {
    **dict.fromkeys(("1", "1.0", "yes", "y", "true"), 1.0),
    **dict.fromkeys(("0", "0.0", "no", "n", "false"), 0.0),
}
_TARGET_NAMES = ("label", "labels", "class", "target")
# Columns that describe a case rather than its outcome. They are targets only when the user names them.
_DESCRIPTIVE = re.compile(
    r"(?i:(patient|subject|case|study|series|image|file|scan)?[ _]?(u?id|index|name|age|sex|gender|date))"
    r"|(?i:notes?|comments?|remarks?|description|site|hospital|scanner|view|fold)"
    r"|(?i:patient|subject|unnamed: \d+)|.+(?i:[ _](u?id|notes?|date))|.+[a-z]U?ID"
)
_NUMBER = re.compile(r"[-+−]?\d*[.,]?\d+([eE][-+]?\d+)?")
_HYPHEN_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d]{2})-(?=[^\W\d]{2})")
_MAX_UNEXPLAINED_CLASSES = 20


@dataclass(frozen=True)
class Targets:
    """A task and the columns that hold it: one per output, or a single one of class names."""

    task: Task
    columns: tuple[str, ...]

    def read(self, table: Table, row: Row) -> tuple[float, ...]:
        """One number per output."""
        if self.task.kind == "regression":
            return tuple(_read_measurement(table, row, column) for column in self.columns)
        if self.task.kind == "multiclass" and len(self.columns) == 1:
            return self._read_class(table, row)
        flags = tuple(read_flag(table, row, column) for column in self.columns)
        if self.task.kind == "multiclass" and sum(flags) != 1:
            raise InputError(
                f"{table.where(row)}: write 1 in one of {', '.join(self.columns)} and 0 in the rest."
            )
        return flags

    @cached_property
    def _class_keys(self) -> list[str]:
        return [class_key(name) for name in self.task.outputs]

    def _read_class(self, table: Table, row: Row) -> tuple[float, ...]:
        column, classes = self.columns[0], self.task.outputs
        key = class_key(row[column])
        one_hot = tuple(float(key == known) for known in self._class_keys)
        if any(one_hot):
            return one_hot
        if is_missing(row[column]):
            raise InputError(f"{table.where(row)}: {column} has no value. Fill it in or remove the row.")
        raise InputError(f"{table.where(row)}: unknown class {row[column]!r}. Known: {', '.join(classes)}.")


def read_flag(table: Table, row: Row, column: str) -> float:
    """The cell as 1 or 0, or NaN where it is unknown."""
    if (flag := _flag(row[column])) is not None:
        return flag
    if is_missing(row[column]):
        return math.nan
    raise InputError(f"{table.where(row)}: {column} is {row[column]!r}. Write 1, 0, or nothing for unknown.")


def find_targets(
    table: Table, free: Sequence[str], names: Sequence[str] | None, default_kind: TaskKind, task: Task | None
) -> Targets:
    """Decide what to predict, from the columns that the user `names` or else from the `free` ones."""
    named = list(dict.fromkeys(table.column(name) for name in names or ()))
    targets = (
        _match(table, free, named, task)
        if task
        else _infer(table, named or _choose(table, free), default_kind)
    )
    unused = [column for column in free if column not in targets.columns]
    logger.info(
        "%s: %s task from %s, with the outputs %s.%s",
        table.path.name,
        targets.task.kind,
        f"the column {targets.columns[0]!r}"
        if len(targets.columns) == 1
        else f"{len(targets.columns)} columns",
        ", ".join(targets.task.outputs),
        f" Not used: {', '.join(unused)}." if unused else "",
    )
    return targets


def _choose(table: Table, free: Sequence[str]) -> list[str]:
    """The target columns, where the table leaves no doubt."""
    candidates = [column for column in free if not _DESCRIPTIVE.fullmatch(column)]
    candidates = [column for column in candidates if name_key(column) in _TARGET_NAMES] or candidates
    if len(candidates) == 1 or (candidates and all(_are_flags(_values(table, [c])) for c in candidates)):
        return candidates
    if not free:
        raise InputError(f"{table.path} has no targets. Add a column 'label', or one column for each output.")
    example = ",".join(repr(column) for column in (candidates or free)[:2])
    raise InputError(
        f"{table.path}: it is not clear which of these columns to predict: {', '.join(free)}. "
        f'Name them, such as --targets "[{example}]".'
    )


def _infer(table: Table, columns: list[str], default_kind: TaskKind) -> Targets:
    values = _values(table, columns)
    if not values:
        raise InputError(f"{table.path} has no values under {', '.join(columns)}. Fill them in.")
    kind: TaskKind
    if len(columns) == 1:
        kind = _kind_of_column(values, default_kind)
        if kind == "multiclass":
            return Targets(Task(kind, _classes(table, columns[0], values)), tuple(columns))
    elif not _are_flags(values) or (default_kind == "regression" and _are_counts(values)):
        kind = "regression"
    elif default_kind == "multiclass" and all(_is_one_hot(row, columns) for row in table.rows):
        kind = "multiclass"
    else:
        kind = "multilabel"
    return Targets(Task(kind, tuple(columns)), tuple(columns))


def _kind_of_column(values: list[str], default_kind: TaskKind) -> TaskKind:
    numbers = {number for value in values if (number := _number(value)) is not None}
    counted = len(numbers) <= _MAX_UNEXPLAINED_CLASSES or numbers <= set(range(len(numbers) + 1))
    if not counted or not all(number.is_integer() for number in numbers):
        return "regression"
    if default_kind == "regression" and sum(bool(_NUMBER.match(value)) for value in values) > len(values) / 2:
        return "regression"
    if default_kind == "multilabel" and all(_flag(value) is not None for value in values):
        return "multilabel"
    return "multiclass"


def _classes(table: Table, column: str, values: list[str]) -> tuple[str, ...]:
    """Each class in its commonest spelling: numbers in rising order, then names in alphabetical order."""
    counts = Counter(values)
    spellings: dict[str, str] = {}
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        key = class_key(value)
        spellings.setdefault(key, value if _number(value) is None else key)
    if len(spellings) < 2:
        raise InputError(
            f"{table.path}: {column} holds only the class {values[0]!r}. Training needs two or more."
        )
    if joined := [value for value in counts if "|" in value]:
        raise InputError(f"{table.path}: {column} joins labels, as in {joined[0]!r}. Give each a 0/1 column.")
    if len(spellings) > max(_MAX_UNEXPLAINED_CLASSES, len(values) / 2):
        raise InputError(
            f"{table.path}: {column} has {len(spellings)} values in {len(values)} rows: too many classes. "
            "Write measurements as plain numbers, or name another column with --targets."
        )
    sizes = Counter(map(class_key, values))
    if lone := [spellings[key] for key in spellings if sizes[key] == 1]:
        logger.warning(
            "%s: only one row has the class %s. Check its spelling.", table.path.name, ", ".join(lone)
        )
    order = sorted(spellings, key=lambda key: (_number(key) is None, _number(key) or 0, key))
    return tuple(spellings[key] for key in order)


def _match(table: Table, free: Sequence[str], named: list[str], task: Task) -> Targets:
    """The columns that hold a trained bundle's outputs, in the bundle's order."""
    if len(named) == 1 and (task.kind == "multiclass" or len(task.outputs) == 1):
        return Targets(task, tuple(named))
    columns = [column for output in task.outputs if (column := table.find(output))]
    if len(columns) == len(task.outputs):
        return Targets(task, tuple(columns))
    if task.kind == "multiclass":
        classes = set(map(class_key, task.outputs))
        known = [c for c in free if {class_key(value) for value in _values(table, [c])} & classes]
        chosen = _choose(table, known or free)
        if len(chosen) == 1:
            return Targets(task, tuple(chosen))
    missing = [output for output in task.outputs if not table.find(output)]
    raise InputError(
        f"{table.path} has no column for the bundle's outputs {', '.join(missing)}. "
        f"It has: {', '.join(table.columns)}. Add or rename columns."
    )


def _read_measurement(table: Table, row: Row, column: str) -> float:
    if not math.isfinite(value := table.number(row, column)):
        raise InputError(f"{table.where(row)}: {column} has no value. Fill it in or remove the row.")
    return value


def _values(table: Table, columns: Sequence[str]) -> list[str]:
    return [row[column] for row in table.rows for column in columns if not is_missing(row[column])]


def _number(text: str) -> float | None:
    return float(text.replace(",", ".").replace("−", "-")) if _NUMBER.fullmatch(text) else None


def _flag(text: str) -> float | None:
    if (flag := _FLAGS.get(text.lower())) is not None:
        return flag
    return number if (number := _number(text)) in (0, 1) else None


def _are_flags(values: list[str]) -> bool:
    """Mostly is enough: a stray 2 or -1 must be reported as a bad cell, not turn labels into measurements."""
    others = [value for value in values if _flag(value) is None]
    return len(others) < len(values) / 2 and all((_number(value) or 0.0).is_integer() for value in others)


def _are_counts(values: list[str]) -> bool:
    return any((_number(value) or 0) > 1 for value in values)


def _is_one_hot(row: Row, columns: Sequence[str]) -> bool:
    flags = [_flag(row[column]) for column in columns]
    return flags.count(1) == 1 and None not in flags


def class_key(text: str) -> str:
    """What the spellings of one class have in common."""
    number = _number(text)
    if number is not None and number.is_integer():
        return str(int(number))
    return name_key(_HYPHEN_BETWEEN_WORDS.sub("", text))
