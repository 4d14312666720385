"""Finding the targets among a table's columns, and reading them."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

from afpe_monai.errors import InputError
from afpe_monai.tables import Row, Table, name_key, parse_number
from afpe_monai.tasks import Multiclass, Task, find_task
from afpe_monai.tasks.cells import MAX_UNEXPLAINED_CLASSES, as_flag, class_key, known_cells

logger = logging.getLogger(__name__)

_TARGET_NAMES = ("label", "labels", "class", "target")
_NUMERIC_START = re.compile(r"[-+−]?[.,]?\d")
# Columns that describe a case rather than its outcome. They are targets only when the user names them.
_DESCRIPTIVE = re.compile(
    r"(?i:(patient|subject|case|study|series|image|file|scan)?[ _]?(u?id|index|name|age|sex|gender|date))"
    r"|(?i:notes?|comments?|remarks?|description|site|hospital|scanner|view|fold)"
    r"|(?i:patient|subject|unnamed: \d+)|.+(?i:[ _](u?id|notes?|date))|.+[a-z]U?ID"
)


@dataclass(frozen=True)
class Targets:
    """A task and the columns that hold it: one per output, or a single one of class names."""

    task: Task
    columns: tuple[str, ...]

    def read(self, table: Table, row: Row) -> tuple[float, ...]:
        """One number per output."""
        return self.task.read_target(table, row, self.columns)


def find_targets(
    table: Table, free: Sequence[str], names: Sequence[str] | None, default_kind: str, task: Task | str | None
) -> Targets:
    """Decide what to predict, from the columns that the user `names` or else from the `free` ones."""
    named = list(dict.fromkeys(table.column(name) for name in names or ()))
    if isinstance(task, Task):
        targets = _match(table, free, named, task)
    elif task:
        columns = named or _choose(table, free)
        targets = Targets(find_task(task).from_columns(table, columns), tuple(columns))
    else:
        targets = _infer(table, named or _choose(table, free), default_kind)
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
    if len(candidates) == 1 or (candidates and all(_are_flags(known_cells(table, [c])) for c in candidates)):
        return candidates
    if not free:
        raise InputError(f"{table.path} has no targets. Add a column 'label', or one column for each output.")
    example = ",".join(repr(column) for column in (candidates or free)[:2])
    raise InputError(
        f"{table.path}: it is not clear which of these columns to predict: {', '.join(free)}. "
        f'Name them, such as --targets "[{example}]".'
    )


def _infer(table: Table, columns: list[str], default_kind: str) -> Targets:
    values = known_cells(table, columns)
    if not values:
        raise InputError(f"{table.path} has no values under {', '.join(columns)}. Fill them in.")
    if len(columns) == 1:
        kind = _kind_of_column(values, default_kind)
    elif not _are_flags(values) or (default_kind == "regression" and _are_counts(values)):
        kind = "regression"
    elif default_kind == "multiclass" and all(_is_one_hot(row, columns) for row in table.rows):
        kind = "multiclass"
    else:
        kind = "multilabel"
    return Targets(find_task(kind).from_columns(table, columns), tuple(columns))


def _kind_of_column(values: list[str], default_kind: str) -> str:
    numbers = {number for value in values if (number := parse_number(value)) is not None}
    counted = len(numbers) <= MAX_UNEXPLAINED_CLASSES or numbers <= set(range(len(numbers) + 1))
    if not counted or not all(number.is_integer() for number in numbers):
        return "regression"
    if (
        default_kind == "regression"
        and sum(bool(_NUMERIC_START.match(value)) for value in values) > len(values) / 2
    ):
        return "regression"
    if default_kind == "multilabel" and all(as_flag(value) is not None for value in values):
        return "multilabel"
    return "multiclass"


def _match(table: Table, free: Sequence[str], named: list[str], task: Task) -> Targets:
    """The columns that hold a trained bundle's outputs, in the bundle's order."""
    if len(named) == 1 and (isinstance(task, Multiclass) or len(task.outputs) == 1):
        return Targets(task, tuple(named))
    columns = [column for output in task.outputs if (column := table.find(output))]
    if len(columns) == len(task.outputs):
        return Targets(task, tuple(columns))
    if isinstance(task, Multiclass):
        classes = set(map(class_key, task.outputs))
        known = [c for c in free if {class_key(value) for value in known_cells(table, [c])} & classes]
        chosen = _choose(table, known or free)
        if len(chosen) == 1:
            return Targets(task, tuple(chosen))
    missing = [output for output in task.outputs if not table.find(output)]
    raise InputError(
        f"{table.path} has no column for the bundle's outputs {', '.join(missing)}. "
        f"It has: {', '.join(table.columns)}. Add or rename columns."
    )


def _are_flags(values: list[str]) -> bool:
    """Mostly is enough: a stray 2 or -1 must be reported as a bad cell, not turn labels into measurements."""
    others = [value for value in values if as_flag(value) is None]
    return len(others) < len(values) / 2 and all(
        (parse_number(value) or 0.0).is_integer() for value in others
    )


def _are_counts(values: list[str]) -> bool:
    return any((parse_number(value) or 0) > 1 for value in values)


def _is_one_hot(row: Row, columns: Sequence[str]) -> bool:
    flags = [as_flag(row[column]) for column in columns]
    return flags.count(1) == 1 and None not in flags
