"""Remembering which cases a bundle's weights have learned, so that scoring them again is noticed."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from afpe_monai.data.cases import Case
from afpe_monai.tables import read_table, write_table
from afpe_monai.workflow.bundle import Bundle

COLUMNS = ("id", "group")


def record_learned(output: Bundle, cases: Iterable[Case], parent: Bundle | None) -> None:
    """List the training cases of `output`, with those of the bundle that it is fine-tuned from."""
    rows = [*_learned(parent), *((case.id, case.group or "") for case in _named(cases))]
    if rows:
        write_table(output.learned_file, COLUMNS, dict.fromkeys(rows))
    else:
        output.learned_file.unlink(missing_ok=True)


def count_learned(bundle: Bundle, cases: Iterable[Case]) -> int:
    """How many of `cases` share their id or their patient with one that `bundle` was trained on."""
    rows = _learned(bundle)
    ids, patients = {name for name, _ in rows}, {group.casefold() for _, group in rows if group}
    return sum(case.id in ids or (case.group or "").casefold() in patients for case in _named(cases))


def leak_warning(count: int, cases: str, learner: str) -> str:
    return (
        f"DATA LEAK: {count:,} of the {cases} have the id or the patient of a case that {learner} was "
        "trained on, so scores may be too high."
    )


def _learned(bundle: Bundle | None) -> Sequence[tuple[str, str]]:
    if bundle is None or not bundle.learned_file.is_file():
        return []
    table = read_table(bundle.learned_file, COLUMNS)
    id_column, group_column = map(table.column, COLUMNS)
    return [(row[id_column], row[group_column]) for row in table.rows]


def _named(cases: Iterable[Case]) -> Iterable[Case]:
    """Cases that are files. A row of an array has only its number, which every split repeats."""
    return (case for case in cases if isinstance(case.image, Path))
