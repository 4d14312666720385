"""Finding the targets among a table's columns, and the task that they pose."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from afpe_monai.data.sources import labels
from afpe_monai.data.sources.columns import DESCRIPTIVE, TARGET_NAMES, Manifest
from afpe_monai.data.sources.labels import (
    Meanings,
    TargetReader,
    are_marks,
    is_mark,
    is_uncertain,
    known_cells,
)
from afpe_monai.errors import InputError, caveat, refuse_unused
from afpe_monai.tables import Row, Table, class_key, is_missing, name_key, parse_number
from afpe_monai.tasks import Multiclass, Multilabel, Task, find_task

logger = logging.getLogger(__name__)

MAX_UNEXPLAINED_CLASSES = 20
_FINDINGS_NAMES = ("classname", "finding", "findings", "findinglabel", "findinglabels")
_NUMERIC_START = re.compile(r"[-+−]?[.,]?\d")
_THOUSANDS = re.compile(r"\d\D\d{3}\b")


def find_targets(
    manifest: Manifest, names: Sequence[str], default_kind: str, task: Task | str | None, meanings: Meanings
) -> tuple[Task, Table, TargetReader]:
    """Decide what to predict, from the columns that the user `names` or else from the free ones.

    Args:
        default_kind: The kind of task to take where the targets fit several.
        task: The kind of task; or a trained bundle's task, to read the targets in its order.

    Returns:
        The task, the manifest's table with one row for each case, and what reads a row's target.
    """
    table, free = manifest.table, manifest.free
    named = list(dict.fromkeys(map(table.column, names)))
    if isinstance(task, Task):
        columns = _match(table, free, named, task)
    else:
        columns = named or _choose(table, free, meanings, manifest.roles.get("mask"))
        task = _new_task(table, columns, task or _guess_kind(table, columns, default_kind, meanings))
        cells = {row[column] for row in table.rows for column in columns if isinstance(task, Multilabel)}
        refuse_unused("no finding's cell is empty", blank="" not in cells and meanings.blank)
        refuse_unused("no finding is -1", uncertain=not any(map(is_uncertain, cells)) and meanings.uncertain)
    unused = [column for column in free if column not in columns]
    logger.info(
        "%s: %s task from %s, with the outputs %s.%s",
        table.path.name,
        task.kind,
        f"the column {columns[0]!r}" if len(columns) == 1 else f"{len(columns)} columns",
        ", ".join(task.outputs),
        f" Not used: {', '.join(unused)}." if unused else "",
    )
    if isinstance(task, Multiclass) and len(columns) == 1:
        return task, table, labels.class_reader(table, columns[0], task.outputs)
    if not isinstance(task, Multilabel):
        return task, table, partial(_one_hot if isinstance(task, Multiclass) else _numbers, table, columns)
    if len(columns) < len(task.outputs) or labels.names_findings(table, columns):
        table = _join_rows(manifest, columns[0])
        return task, table, labels.list_reader(table, columns[0], task.outputs, meanings)
    return task, table, labels.column_reader(table, columns, meanings)


def _new_task(table: Table, columns: list[str], kind: str) -> Task:
    if not known_cells(table, columns):
        raise InputError(f"{table.path} has no values under {', '.join(columns)}. Fill them in.")
    if issubclass(task := find_task(kind), Multiclass) and len(columns) == 1:
        return task(labels.find_classes(table, columns[0]))
    if issubclass(task, Multilabel) and labels.names_findings(table, columns):
        return task(labels.find_findings(table, columns[0]))
    return task(tuple(columns))


def _one_hot(table: Table, columns: Sequence[str], row: Row) -> tuple[float, ...]:
    if sum(flags := tuple(labels.read_flag(table, row, column) for column in columns)) != 1:
        raise InputError(f"{table.where(row)}: write 1 in one of {', '.join(columns)} and 0 in the rest.")
    return flags


def _numbers(table: Table, columns: Sequence[str], row: Row) -> tuple[float, ...]:
    values = {column: table.number(row, column) for column in columns}
    if empty := [column for column, value in values.items() if not math.isfinite(value)]:
        raise labels.no_value(table, row, empty[0])
    return tuple(values.values())


def _join_rows(manifest: Manifest, column: str) -> Table:
    """A row for each case, with the findings of all its rows listed under `column`."""
    table, cases = manifest.table, dict[tuple[str, ...], list[Row]]()
    for row in table.rows:
        cases.setdefault(tuple(row[c] for c in (*manifest.images, *manifest.roles.values())), []).append(row)
    if len(cases) == len(table.rows):
        return table
    for other in (c for c in manifest.free if c != column and not DESCRIPTIVE.fullmatch(c)):
        varies = any(row[other] != rows[0][other] for rows in cases.values() for row in rows)
        if varies and all(map(is_mark, known_cells(table, [other]))):
            raise InputError(
                f"{table.path} has a row for each finding, but {other} may say that some are absent. "
                f"Give each finding a 0/1 column, or remove {other} and the rows of absent findings."
            )
    logger.info("%d rows are %d cases. A finding without a row is absent.", len(table.rows), len(cases))

    def join(rows: Sequence[Row]) -> Row:
        names = dict.fromkeys(row[column] for row in rows if not is_missing(row[column]))
        return Row(rows[0].line, rows[0].cells | {column: "|".join(names) or rows[0][column]})

    return replace(table, rows=list(map(join, cases.values())))


def _names_outputs(table: Table, column: str, task: Task) -> bool:
    """Whether the cells of `column` name classes or findings of `task`."""
    if isinstance(task, Multiclass):
        return any(
            labels.class_index(cell, task.outputs) is not None for cell in set(known_cells(table, [column]))
        )
    lists = labels.split_lists(table, column, task.outputs) if isinstance(task, Multilabel) else {}
    return not {class_key(n) for names in lists.values() for n in names}.isdisjoint(
        map(class_key, task.outputs)
    )


def _choose(table: Table, free: Sequence[str], meanings: Meanings, mask: str | None = None) -> list[str]:
    """The target columns, where the table leaves no doubt."""
    candidates = [column for column in free if not DESCRIPTIVE.fullmatch(column)]
    if mask and not candidates:
        raise InputError(
            f"{table.path} has label maps under {mask}, and nothing else to learn. To learn them, "
            "train segment_afpe. Otherwise add a column 'target', or name one with --targets."
        )
    candidates = [column for column in candidates if name_key(column) in TARGET_NAMES] or candidates
    if len(candidates) == 1:
        return candidates
    cells = [known_cells(table, [column]) for column in candidates]
    are_flags = [are_marks(values) if values else bool(meanings.blank) for values in cells]
    if candidates and all(are_flags):
        return candidates
    if len(lists := [c for c in candidates if name_key(c) in _FINDINGS_NAMES]) == 1 and not any(are_flags):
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
    if len(named) == 1 and (len(task.outputs) == 1 or _names_outputs(table, named[0], task)):
        return named
    columns = [column for output in task.outputs if (column := table.find(output))]
    if len(columns) == len(task.outputs):
        return columns
    naming = [column for column in named or free if _names_outputs(table, column, task)]
    if naming and len(found := _choose(table, naming, Meanings())) == 1:
        return found
    missing = [output for output in task.outputs if not table.find(output)]
    raise InputError(
        f"{table.path} has no column for the bundle's outputs {', '.join(missing)}, "
        f"and none that names them. It has: {', '.join(table.columns)}. Add or rename columns."
    )


def _guess_kind(table: Table, columns: list[str], default_kind: str, meanings: Meanings) -> str:
    values = known_cells(table, columns)
    if len(columns) > 1:
        are_counts = default_kind == "regression" and any(abs(parse_number(v) or 0) > 1 for v in set(values))
        if are_counts or not are_marks(values):
            return "regression"
        flags = ([labels.as_flag(row[column]) for column in columns] for row in table.rows)
        one_hot = default_kind == "multiclass" and all(row.count(1) == 1 and None not in row for row in flags)
        return "multiclass" if one_hot else "multilabel"
    (column,) = columns
    if labels.has_lists(values) or _is_one_finding(table, column, default_kind, meanings):
        return "multilabel"
    if _are_measurements(table, column, default_kind):
        return "regression"
    _check_classes(table, column, values)
    return "multiclass"


def _is_one_finding(table: Table, column: str, default_kind: str, meanings: Meanings) -> bool:
    """Whether a lone column says present or absent. Else its values may be two or three classes."""
    if not all(map(is_mark, values := set(known_cells(table, [column])))):
        return False
    has_gaps = any(row[column] not in values for row in table.rows)
    has_uncertain = any(map(is_uncertain, values))
    if (has_gaps and meanings.blank) or (has_uncertain and meanings.uncertain):
        return True
    return default_kind == "multilabel" and (
        has_gaps or not (has_uncertain or any(map(labels.is_verdict, values)))
    )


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
    caveat(
        f"The {len(distinct)} whole numbers under {column} are taken as measurements.",
        "If they are classes, give --task multiclass; if not, --task regression.",
    )
    return True


def _check_classes(table: Table, column: str, values: list[str]) -> None:
    """Refuse, or warn of, classes that may be something else."""
    classes = labels.distinct_names(values)
    if len(classes) > max(MAX_UNEXPLAINED_CLASSES, len(values) / 2):
        raise InputError(
            f"{table.path}: {column} has {len(classes)} values in {len(values)} rows: too many classes. "
            "Write measurements as plain numbers, choose with --targets, or give --task multiclass."
        )
    if joined := [name for name in classes if re.search(r"[,;/+&\n]\s*\w", name)]:
        hint = "If it lists findings, join them with |; if not, give --task multiclass."
        caveat(f"{joined[0]!r} is taken as one class.", hint)
    elif len(classes) > 2 and all(map(is_mark, classes)) and any(map(is_uncertain, classes)):
        hint = "If it marks an uncertain finding, give --uncertain unknown; if not, give --task multiclass."
        caveat("-1 is taken as a class.", hint)
