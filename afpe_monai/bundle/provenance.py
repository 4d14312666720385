"""What a run was trained on, so that no changed data is resumed, and no learned case scored unawares."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from afpe_monai.bundle.folder import Bundle
from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.dataset import CachedCases
from afpe_monai.data.identity import case_digest, inputs_digest, pixel_digest, scan_digest
from afpe_monai.data.sources.patients import patient_key
from afpe_monai.files import check_format, read_json, stamp, write_text
from afpe_monai.tables import read_table, write_table

Record = Mapping[str, Any]
_CHANGES = {
    "content": "with other contents",
    "target": "with other labels",
    "group": "with another patient",
    "split": "with another split",
}


def write_fingerprint(run: Bundle, cohort: Cohort) -> None:
    """Store each case's split, contents, targets and patient, a line for each."""
    lines = ",\n".join(json.dumps(record) for record in _records(cohort))
    write_text(run.fingerprint_file, json.dumps(stamp("fingerprint"))[:-1] + f', "cases": [\n{lines}\n]}}\n')


def find_changes(run: Bundle, cohort: Cohort) -> list[str]:
    """How `cohort` differs from the data that `run` began with. Moving or renaming files is no change."""
    if cohort.task != run.task:
        before, now = (f"{task.kind} of {', '.join(task.outputs)}" for task in (run.task, cohort.task))
        return [f"the task was {before}, and is now {now}"]
    if cohort.synthetic != run.synthetic:
        return [f"the data was {run.trained_on}, and is now {cohort.name}"]
    if cohort.synthetic:
        return []
    if cohort.overruled:
        changes: Iterable[tuple[str, str]] = ((_CHANGES["split"], name) for name in cohort.overruled)
    elif run.fingerprint_file.is_file():
        saved = check_format("fingerprint", read_json(run.fingerprint_file), run.fingerprint_file)["cases"]
        changes = _changed_cases(saved, list(_records(cohort)))
    else:
        changes = _changed_ids(run, cohort)
    cases = defaultdict(list)
    for change, name in changes:
        cases[change].append(name)
    return [f"{len(names):,} case(s) {change}, such as {names[0]}" for change, names in cases.items()]


def _records(cohort: Cohort) -> Iterator[Record]:
    for split, cases in cohort.splits.items():
        for case in cases:
            target = case.target and [None if math.isnan(value) else float(value) for value in case.target]
            content = [case_digest(case), case.spacing and list(case.spacing), *inputs_digest(case)]
            yield {"id": case.id, "split": split, "content": content, "target": target, "group": case.patient}


def _changed_cases(saved: Sequence[Record], now: Sequence[Record]) -> Iterator[tuple[str, str]]:
    """A case is unchanged if all but its id is as it was. The others are described by their ids."""

    def key(record: Record) -> str:
        return repr([record[name] for name in _CHANGES])

    before, after = Counter(map(key, saved)), Counter(map(key, now))
    gone = {record["id"]: record for record in saved if before[key(record)] > after[key(record)]}
    for record in now:
        if after[key(record)] > before[key(record)]:
            old = gone.pop(record["id"], None)
            changed = (text for name, text in _CHANGES.items() if old and old[name] != record[name])
            yield next(changed, "added"), record["id"]
    yield from (("removed", name) for name in gone)


def _changed_ids(run: Bundle, cohort: Cohort) -> Iterator[tuple[str, str]]:
    """Release 0.1.0 kept only the ids: of all cases if it drew the split, and else of the training cases."""
    drawn = run.split_file.is_file()
    if (file := run.split_file if drawn else run.learned_file).is_file():
        saved = {row["id"] for row in read_table(file, ["id"]).rows}
        now = {
            case.id for split, cases in cohort.splits.items() if drawn or split == "train" for case in cases
        }
        yield from (("added", name) for name in sorted(now - saved))
        if drawn or read_json(run.config("train")).get("finetune_from") is None:
            yield from (("removed", name) for name in sorted(saved - now))


class Learned(NamedTuple):
    """A row of learned.csv. Release 0.1.0 wrote no digests."""

    id: str
    group: str
    content: str = ""
    pixels: str = ""

    def marks(self, by_name: bool) -> set[tuple[str, str]]:
        marks = {
            ("group", self.group and patient_key(self.group)),
            ("content", self.content),
            ("pixels", self.pixels),
        }
        return {mark for mark in marks | {("id", self.id * by_name)} if mark[1]}


def write_learned(output: Bundle, dataset: CachedCases | None, sources: Iterable[Bundle]) -> None:
    """List the training cases of `output`, with those of the bundles whose weights it holds."""
    if rows := [*(row for source in sources for row in _read_learned(source)), *_describe(dataset or [])]:
        write_table(output.learned_file, Learned._fields, dict.fromkeys(rows))


def count_learned(bundle: Bundle, cases: CachedCases | Iterable[Case]) -> int:
    """How many of `cases` share their image or their patient with one that `bundle` was trained on."""
    learned = {mark for row in _read_learned(bundle) for mark in row.marks(by_name=not row.content)}
    return sum(bool(case.marks(by_name=True) & learned) for case in _describe(cases)) if learned else 0


def leak_warning(count: int, cases: str, learner: str) -> str:
    return (
        f"DATA LEAK: {count:,} of the {cases} have the image or the patient of a case that {learner} was "
        "trained on, so scores may be too high."
    )


def _read_learned(bundle: Bundle) -> list[Learned]:
    if not bundle.learned_file.is_file():
        return []
    table = read_table(bundle.learned_file, ("id", "group"))
    columns = [table.find(name) for name in Learned._fields]
    return [Learned(*(row[column] if column else "" for column in columns)) for row in table.rows]


def _describe(cases: CachedCases | Iterable[Case]) -> Iterator[Learned]:
    """All but the rows of a published array, which keeps its own split."""
    dataset = cases if isinstance(cases, CachedCases) else None
    for index, case in enumerate(cases.cases if isinstance(cases, CachedCases) else cases):
        if not isinstance(case.scan, np.ndarray):
            pixels = pixel_digest(dataset.cached_image(index)) if dataset else ""
            yield Learned(case.id, case.patient or "", scan_digest(case.scan), pixels)
