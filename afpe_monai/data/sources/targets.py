"""Finding the targets among a table's columns, and the task that they pose."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

from afpe_monai.data.sources.columns import DESCRIPTIVE, TARGET_NAMES, Manifest
from afpe_monai.data.sources.repeats import has_row_per_finding, join_rows, rows_by_case
from afpe_monai.errors import InputError
from afpe_monai.tables import Row, Table, name_key, parse_number
from afpe_monai.tasks import Task, find_task
from afpe_monai.tasks.cells import (
    Meanings,
    are_marks,
    as_flag,
    distinct_names,
    is_mark,
    is_uncertain,
    is_verdict,
    known_cells,
)
from afpe_monai.tasks.findings import TargetReader, has_lists

logger = logging.getLogger(__name__)

MAX_UNEXPLAINED_CLASSES = 20
_FINDINGS_NAMES = ("classname", "finding", "findings", "findinglabel", "findinglabels")
_NUMERIC_START = re.compile(r"[-+−]?[.,]?\d")
_THOUSANDS = re.compile(r"\d\D\d{3}\b")


@dataclass(frozen=True)
class Targets:
    """A task, the manifest's table with one row for each case, and what reads a row's target."""

    task: Task
    table: Table
    read: TargetReader


def find_targets(
    manifest: Manifest, names: Sequence[str], default_kind: str, task: Task | str | None, meanings: Meanings
) -> Targets:
    """Decide what to predict, from the columns that the user `names` or else from the free ones."""
    table, free = manifest.table, manifest.free
    if not (names or isinstance(task, Task)) and "mask" in manifest.roles and not _candidates(free):
        raise InputError(
            f"{table.path} has label maps under {manifest.roles['mask']}, and nothing else to learn. "
            "To learn them, train segment_afpe. Otherwise add a column 'target', or name one with --targets."
        )
    named = list(dict.fromkeys(map(table.column, names)))
    cases = rows_by_case(table, [*manifest.images, *manifest.roles.values()])
    if isinstance(task, Task):
        columns, task_class = _match(table, free, named, task), type(task)
    else:
        columns = named or _choose(table, free, meanings)
        if not known_cells(table, columns):
            raise InputError(f"{table.path} has no values under {', '.join(columns)}. Fill them in.")
        task_class = find_task(task or _guess_kind(table, cases, columns, default_kind, meanings))
    unused = [column for column in free if column not in columns]
    if task_class.joins_rows(table, columns):
        table = join_rows(table, cases, columns[0], [c for c in unused if not DESCRIPTIVE.fullmatch(c)])
    if not isinstance(task, Task):
        task = task_class.from_columns(table, columns)
    logger.info(
        "%s: %s task from %s, with the outputs %s.%s",
        table.path.name,
        task.kind,
        f"the column {columns[0]!r}" if len(columns) == 1 else f"{len(columns)} columns",
        ", ".join(task.outputs),
        f" Not used: {', '.join(unused)}." if unused else "",
    )
    return Targets(task, table, task.target_reader(table, columns, meanings))


def _candidates(free: Sequence[str]) -> list[str]:
    return [column for column in free if not DESCRIPTIVE.fullmatch(column)]


def _choose(table: Table, free: Sequence[str], meanings: Meanings) -> list[str]:
    """The target columns, where the table leaves no doubt."""
    candidates = _candidates(free)
    candidates = [column for column in candidates if name_key(column) in TARGET_NAMES] or candidates
    if len(candidates) == 1:
        return candidates
    cells = [known_cells(table, [column]) for column in candidates]
    marked = [are_marks(values) if values else bool(meanings.blank) for values in cells]
    if candidates and all(marked):
        return candidates
    if len(lists := [c for c in candidates if name_key(c) in _FINDINGS_NAMES]) == 1 and not any(marked):
        return lists
    if not free:
        raise InputError(f"{table.path} has no targets. Add a column 'label', or one column for each output.")
    example = ",".join(repr(column) for column in (candidates or free)[:2])
    raise InputError(
        f"{table.path}: it is not clear which of these columns to predict: {', '.join(free)}. "
        f'Name them, such as --targets "[{example}]".'
    )


def _match(table: Table, free: Sequence[str], named: list[str], task: Task) -> list[str]:
    """The columns that hold a trained bundle's outputs, in the bundle's order."""
    if len(named) == 1 and (len(task.outputs) == 1 or task.is_named_in(table, named[0])):
        return named
    columns = [column for output in task.outputs if (column := table.find(output))]
    if len(columns) == len(task.outputs):
        return columns
    naming = [column for column in named or free if task.is_named_in(table, column)]
    if naming and len(chosen := _choose(table, naming, Meanings())) == 1:
        return chosen
    missing = [output for output in task.outputs if not table.find(output)]
    raise InputError(
        f"{table.path} has no column for the bundle's outputs {', '.join(missing)}, "
        f"and none that names them. It has: {', '.join(table.columns)}. Add or rename columns."
    )


def _guess_kind(
    table: Table, cases: Sequence[Sequence[Row]], columns: list[str], default_kind: str, meanings: Meanings
) -> str:
    values = known_cells(table, columns)
    if len(columns) > 1:
        if not are_marks(values) or (default_kind == "regression" and _are_counts(values)):
            return "regression"
        one_hot = default_kind == "multiclass" and all(_is_one_hot(row, columns) for row in table.rows)
        return "multiclass" if one_hot else "multilabel"
    (column,) = columns
    if has_lists(values) or _is_one_finding(table, column, default_kind, meanings):
        return "multilabel"
    if _are_measurements(table, column, default_kind):
        return "regression"
    if default_kind == "multilabel" and not are_marks(values) and has_row_per_finding(cases, column):
        return "multilabel"
    _check_classes(table, column, values)
    return "multiclass"


def _is_one_finding(table: Table, column: str, default_kind: str, meanings: Meanings) -> bool:
    """Whether a lone column says present or absent. Else its values may be two or three classes."""
    if not all(map(is_mark, values := set(known_cells(table, [column])))):
        return False
    has_gaps, has_uncertain = (
        any(row[column] not in values for row in table.rows),
        any(map(is_uncertain, values)),
    )
    if (has_gaps and meanings.blank) or (has_uncertain and meanings.uncertain):
        return True
    return default_kind == "multilabel" and (has_gaps or not (has_uncertain or any(map(is_verdict, values))))


def _are_measurements(table: Table, column: str, default_kind: str) -> bool:
    values = known_cells(table, [column])
    numbers = {value: number for value in values if (number := parse_number(value)) is not None}
    distinct = set(numbers.values())
    if not all(number.is_integer() for number in distinct):
        return True
    if any(_THOUSANDS.search(text) and abs(number) >= 1000 for text, number in numbers.items()):
        return True
    if default_kind == "regression" and sum(bool(_NUMERIC_START.match(v)) for v in values) > len(values) / 2:
        return True
    for row in table.rows:
        if row[column] in numbers:
            table.number(row, column)  # Refuses a 2,000 that may be the class 2.
    if len(distinct) <= MAX_UNEXPLAINED_CLASSES or distinct <= set(range(len(distinct) + 1)):
        return False
    logger.warning(
        "%s: the %d whole numbers under %s are taken as measurements. If they are classes, give --task "
        "multiclass; if not, --task regression.",
        *(table.path.name, len(distinct), column),
    )
    return True


def _check_classes(table: Table, column: str, values: list[str]) -> None:
    """Refuse, or warn of, classes that may be something else."""
    classes = distinct_names(values)
    if len(classes) > max(MAX_UNEXPLAINED_CLASSES, len(values) / 2):
        raise InputError(
            f"{table.path}: {column} has {len(classes)} values in {len(values)} rows: too many classes. "
            "Write measurements as plain numbers, choose with --targets, or give --task multiclass."
        )
    if joined := [name for name in classes if re.search(r"[,;/+&\n]\s*\w", name)]:
        doubt = f"{joined[0]!r} is taken as one class. If it lists findings, join them with |"
    elif len(classes) > 2 and all(map(is_mark, classes)) and any(map(is_uncertain, classes)):
        doubt = "-1 is taken as a class. If it marks an uncertain finding, give --uncertain unknown"
    else:
        return
    logger.warning("%s: %s; if not, give --task multiclass.", table.path.name, doubt)


def _are_counts(values: list[str]) -> bool:
    return any(abs(parse_number(value) or 0) > 1 for value in set(values))


def _is_one_hot(row: Row, columns: Sequence[str]) -> bool:
    flags = [as_flag(row[column]) for column in columns]
    return flags.count(1) == 1 and None not in flags
