"""What a run was trained on: its task, and each case's split, contents, targets and patient."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from afpe_monai.bundle.folder import Bundle
from afpe_monai.data.cases import Cohort
from afpe_monai.data.identity import case_digest
from afpe_monai.files import read_json, write_text
from afpe_monai.tables import read_table
from afpe_monai.versioning import check_format, stamp

Record = Mapping[str, Any]

_CHANGES = {
    "content": "other contents",
    "target": "other labels",
    "group": "another patient",
    "split": "another split",
}


def write_fingerprint(run: Bundle, cohort: Cohort) -> None:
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
        return _summarize(("with another split", name) for name in cohort.overruled)
    if not run.fingerprint_file.is_file():
        return _summarize(_changes_of_names(run, cohort))
    saved = check_format("fingerprint", read_json(run.fingerprint_file), run.fingerprint_file)["cases"]
    return _summarize(_changes_of_cases(saved, list(_records(cohort))))


def _records(cohort: Cohort) -> Iterator[Record]:
    for split, cases in cohort.splits.items():
        for case in cases:
            target = case.target and [None if math.isnan(value) else float(value) for value in case.target]
            content = [case_digest(case), case.spacing and list(case.spacing)]
            yield {"id": case.id, "split": split, "content": content, "target": target, "group": case.patient}


def _changes_of_cases(saved: Sequence[Record], now: Sequence[Record]) -> Iterator[tuple[str, str]]:
    """Pair the cases off, the surest pairs first, and say what differs in each pair and who is left over."""
    for keys in (list(_CHANGES), ["id", "content"], ["content"], ["id", "split"], ["id"]):
        waiting, unpaired = defaultdict(list), []
        for record in saved:
            waiting[repr([record[key] for key in keys])].append(record)
        for record in now:
            if partners := waiting[repr([record[key] for key in keys])]:
                before = partners.pop()
                if changed := [text for key, text in _CHANGES.items() if before[key] != record[key]]:
                    yield f"with {changed[0]}", record["id"]
            else:
                unpaired.append(record)
        saved, now = [record for records in waiting.values() for record in records], unpaired
    yield from (("added", record["id"]) for record in now)
    yield from (("removed", record["id"]) for record in saved)


def _changes_of_names(run: Bundle, cohort: Cohort) -> Iterator[tuple[str, str]]:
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


def _summarize(changes: Iterator[tuple[str, str]]) -> list[str]:
    cases = defaultdict(list)
    for change, name in changes:
        cases[change].append(name)
    return [f"{len(names):,} case(s) {change}, such as {names[0]}" for change, names in cases.items()]
