"""Tables with a row for each finding, and so with several rows for one case."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from afpe_monai.errors import InputError
from afpe_monai.tables import Row, Table, is_missing
from afpe_monai.tasks.cells import class_key, is_mark
from afpe_monai.tasks.findings import means_no_finding

logger = logging.getLogger(__name__)

_ACCIDENTAL_SHARE = 0.05  # Fewer cases with two labels are more likely mistakes in a list of classes.


def rows_by_case(table: Table, case_columns: Sequence[str]) -> list[list[Row]]:
    """The rows that agree in all of `case_columns`."""
    cases: dict[tuple[str, ...], list[Row]] = {}
    for row in table.rows:
        cases.setdefault(tuple(row[column] for column in case_columns), []).append(row)
    return list(cases.values())


def has_row_per_finding(cases: Sequence[Sequence[Row]], column: str) -> bool:
    names = [{class_key(row[column]) for row in rows if not is_missing(row[column])} for rows in cases]
    several = sum(len(found) > 1 for found in names)
    if any(means_no_finding(name) for found in names for name in found):
        return several > 0
    return several > max(1, _ACCIDENTAL_SHARE * len(cases))


def join_rows(table: Table, cases: Sequence[Sequence[Row]], column: str, unused: Sequence[str]) -> Table:
    """A row for each case, with all its findings listed under `column`."""
    if len(cases) == len(table.rows):
        return table
    for other in unused:
        marks = {row[other] for row in table.rows}
        if all(is_mark(mark) or is_missing(mark) for mark in marks) and any(
            len({row[other] for row in rows}) > 1 for rows in cases
        ):
            raise InputError(
                f"{table.path} has a row for each finding, but {other} may say that some are absent. "
                f"Give each finding a 0/1 column, or remove {other} and the rows of absent findings."
            )
    logger.warning(
        "%s: %d rows are read as %d cases, with a row for each finding. A finding without a row is absent.",
        *(table.path.name, len(table.rows), len(cases)),
    )

    def join(rows: Sequence[Row]) -> Row:
        names = dict.fromkeys(row[column] for row in rows if not is_missing(row[column]))
        return Row(rows[0].line, rows[0].cells | {column: "|".join(names) or rows[0][column]})

    return replace(table, rows=list(map(join, cases)))
