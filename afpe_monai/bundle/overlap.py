"""Remembering which cases a bundle's weights have learned, so that scoring them again is noticed."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from afpe_monai.bundle.folder import Bundle
from afpe_monai.data.cases import Case
from afpe_monai.data.dataset import CachedCases
from afpe_monai.data.identity import pixel_digest, scan_digest
from afpe_monai.tables import read_table, write_table


class Learned(NamedTuple):
    """A row of learned.csv. Release 0.1.0 wrote no digests."""

    id: str
    group: str
    content: str = ""
    pixels: str = ""

    def marks(self, by_name: bool) -> set[tuple[str, str]]:
        marks = {("group", self.group.casefold()), ("content", self.content), ("pixels", self.pixels)}
        return {mark for mark in marks | {("id", self.id * by_name)} if mark[1]}


def record_learned(output: Bundle, dataset: CachedCases | None, parent: Bundle | None) -> None:
    """List the training cases of `output`, with those of the bundle that it is fine-tuned from."""
    if rows := [*_read(parent), *_describe(dataset or [])]:
        write_table(output.learned_file, Learned._fields, dict.fromkeys(rows))


def join_learned(output: Bundle, members: Iterable[Bundle]) -> None:
    if rows := [row for member in members for row in _read(member)]:
        write_table(output.learned_file, Learned._fields, dict.fromkeys(rows))


def count_learned(bundle: Bundle, cases: CachedCases | Iterable[Case]) -> int:
    """How many of `cases` share their image or their patient with one that `bundle` was trained on."""
    learned = {mark for row in _read(bundle) for mark in row.marks(by_name=not row.content)}
    return sum(bool(case.marks(by_name=True) & learned) for case in _describe(cases)) if learned else 0


def leak_warning(count: int, cases: str, learner: str) -> str:
    return (
        f"DATA LEAK: {count:,} of the {cases} have the image or the patient of a case that {learner} was "
        "trained on, so scores may be too high."
    )


def _read(bundle: Bundle | None) -> list[Learned]:
    if bundle is None or not bundle.learned_file.is_file():
        return []
    table = read_table(bundle.learned_file, ("id", "group"))
    columns = [table.find(name) for name in Learned._fields]
    return [Learned(*(row[column] if column else "" for column in columns)) for row in table.rows]


def _describe(cases: CachedCases | Iterable[Case]) -> Iterator[Learned]:
    """The cases that are files. A published array keeps its own split."""
    dataset = cases if isinstance(cases, CachedCases) else None
    for index, case in enumerate(cases.cases if isinstance(cases, CachedCases) else cases):
        if isinstance(case.scan, Path):
            pixels = pixel_digest(dataset.cached_image(index)) if dataset else ""
            yield Learned(case.id, case.patient or "", scan_digest(case.scan), pixels)
