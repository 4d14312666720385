"""Splitting cases into train, val and test, and saving the split."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from afpe_monai.data.cases import SPLITS, Case, Cohort
from afpe_monai.data.identity import case_digest, place_digest
from afpe_monai.data.scan import Scan
from afpe_monai.data.sources.problems import Problems
from afpe_monai.errors import InputError, list_problems
from afpe_monai.tables import Row, Table, name_key, read_table, write_table
from afpe_monai.tasks import Task

logger = logging.getLogger(__name__)

SHARES = {"train": 0.70, "val": 0.15, "test": 0.15}
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def read_split_name(table: Table, row: Row, column: str) -> str:
    """The cell as one of `SPLITS`."""
    if split := SPLIT_NAMES.get(name_key(row[column])):
        return split
    raise InputError(f"{table.where(row)}: unknown split {row[column]!r}. Write train, val or test.")


def make_cohort(name: str, task: Task, listed: Sequence[tuple[str | None, Case]], seed: int) -> Cohort:
    """Put each case into its listed split, and draw one for the rest. A missing val is taken from train."""
    splits = {split: [case for given, case in listed if given == split] for split in SPLITS}
    if unassigned := [case for given, case in listed if given is None]:
        drawn = draw_split(unassigned, task, SPLITS, seed)
    elif splits["train"] and not splits["val"]:
        drawn = draw_split(splits["train"], task, ("train", "val"), seed)
    else:
        drawn = {}
    cohort = Cohort(name, task, splits | drawn, generated_split=bool(drawn), lists_test="test" not in drawn)
    _warn_of_leaks(name, cohort.splits)
    return cohort


def draw_split(cases: Sequence[Case], task: Task, splits: Sequence[str], seed: int) -> dict[str, list[Case]]:
    """Assign whole groups so that each stratum is spread as `SHARES` says, whatever the order of `cases`."""
    cases = sorted(cases, key=lambda case: case.id)
    targets = np.array([case.target or () for case in cases], dtype=float)
    strata = task.strata(targets) if task.outputs else [""] * len(cases)
    frequency = Counter(strata)

    def random_rank(group: list[int]) -> bytes:
        return hashlib.sha256(f"{seed}:{cases[group[0]].id}".encode(errors="replace")).digest()

    def rarest(group: list[int]) -> str:
        return min((strata[index] for index in group), key=lambda stratum: (frequency[stratum], stratum))

    held: dict[str, Counter[str]] = {split: Counter() for split in splits}
    assigned: dict[str, list[list[int]]] = {split: [] for split in splits}
    # Rare strata go first, while there is still room to place them well.
    for group in sorted(tied_groups(cases), key=lambda group: (frequency[rarest(group)], random_rank(group))):
        stratum, counts = rarest(group), Counter(strata[index] for index in group)
        # Sainte-Laguë's rule for sharing out seats; a tie goes to the split that is emptier overall.
        _, _, split = min(
            ((held[s][stratum] + counts[stratum] / 2) / SHARES[s], held[s].total() / SHARES[s], s)
            for s in reversed(splits)
        )
        held[split].update(counts)
        assigned[split].append(group)
    for split in splits:
        if not assigned[split] and len(assigned["train"]) > 1:
            assigned[split].append(assigned["train"].pop())
    return {
        split: [cases[i] for i in sorted(i for group in groups for i in group)]
        for split, groups in assigned.items()
    }


def _warn_of_leaks(name: str, splits: dict[str, list[Case]]) -> None:
    """Name the patients and images that lie in several splits. Published splits do, so it is no error."""
    places: dict[tuple[str, str], dict[str, Case]] = defaultdict(dict)
    for split, cases in splits.items():
        for case in cases:
            for tie in _ties(case):
                places[tie][split] = case
    leaks = [
        f"{kind} {next(iter(found.values())).patient if kind == 'patient' else key}: {' and '.join(found)}"
        for (kind, key), found in places.items()
        if len(found) > 1
    ]
    if leaks:
        heading = f"DATA LEAK in {name}: these are in more than one split, so scores may be too high:"
        logger.warning(list_problems(heading, leaks))


def write_split(path: Path, cohort: Cohort) -> None:
    rows = []
    for split, cases in cohort.splits.items():
        for case in cases:
            content = "" if cohort.synthetic else case_digest(case)
            rows.append((case.id, split, case.patient, content, content and place_digest(case)))
    write_table(path, ("id", "split", "group", "content", "place"), rows)


def with_saved_split(cohort: Cohort, split_file: Path | None, split_seed: int) -> Cohort:
    """`cohort`, with the split that training saved in place of a generated one."""
    if split_seed and not cohort.generated_split:
        logger.warning("split_seed has no effect: %s brings its own split.", cohort.name)
    if cohort.generated_split and split_file is not None:
        if Path(split_file).is_file():
            return apply_split(cohort, Path(split_file))
        logger.info("The split of %s is generated. To score every case, add --split all.", cohort.name)
    return cohort


def apply_split(cohort: Cohort, path: Path) -> Cohort:
    """Split the cases as a file from `write_split` says. Cases that it does not know go to test."""
    table = read_table(path, required=("id", "split"))
    id_column, split_column = table.column("id"), table.column("split")
    by_name, by_digest = defaultdict(list), defaultdict(list)
    problems = Problems()
    for row in table.rows:
        with problems.collect():
            name, split = row[id_column], read_split_name(table, row, split_column)
            by_name[name].append(split)
            for digest in filter(None, map(row.cells.get, ("content", "place"))):
                by_digest[digest].append((name, split))
    problems.raise_if_any(path)
    saved: Mapping[str, list[str]] = by_name
    if by_digest:
        saved = _match_contents(cohort, by_digest, by_name.keys(), path)
    else:  # as release 0.1.0 wrote it
        _check_unknown_cases(cohort, saved, path)

    splits: dict[str, list[Case]] = {split: [] for split in SPLITS}
    overruled = []
    for split, cases in cohort.splits.items():
        for case in cases:
            # An id is unique only within its split, so the file may hold it more than once.
            options = saved.get(case.id, ["test"])
            splits[kept := split if split in options else options[0]].append(case)
            if cohort.lists_test and case.id in saved and (split == "test") != (kept == "test"):
                overruled.append(case.id)
    if overruled:
        logger.warning(
            "%s lists %d cases in another split than %s, which holds.", cohort.name, len(overruled), path
        )
    restored = replace(
        cohort,
        overruled=tuple(overruled),
        splits={s: sorted(cases, key=lambda case: case.id) for s, cases in splits.items()},
    )
    _warn_of_leaks(cohort.name, restored.splits)
    return restored


def _match_contents(
    cohort: Cohort, saved: Mapping[str, Sequence[tuple[str, str]]], names: Set[str], path: Path
) -> dict[str, list[str]]:
    """By today's id, the saved splits of each case whose files hold what they held, or lie where they lay."""
    matched, changed, listed = {}, 0, [case for cases in cohort.splits.values() for case in cases]
    for case in listed:
        same_content = saved.get(case_digest(case))
        if rows := same_content or saved.get(place_digest(case)):
            matched[case.id] = [split for name, split in rows if name == case.id] or [rows[0][1]]
            changed += not same_content
    if changed:
        logger.warning(
            "The files of %d cases have changed since %s was saved. They keep their split. If they are new "
            "patients, score them with --split all.",
            *(changed, path),
        )
    if new := [case.id for case in listed if case.id not in matched]:
        alike = sum(name in names for name in new)
        remark = f" {alike} of them have the name of a case there, but lie elsewhere with other contents."
        logger.warning(
            "%d of %d cases are not in %s, and count as test.%s",
            len(new),
            len(listed),
            path,
            remark * bool(alike),
        )
    return matched


def _check_unknown_cases(cohort: Cohort, saved: Mapping[str, Sequence[str]], path: Path) -> None:
    """An id is a path as listed, so a training case that has moved would pass for a new test case."""
    listed = {case.id for cases in cohort.splits.values() for case in cases}
    unknown = sorted(listed - saved.keys())
    gone = {PurePosixPath(old).name: old for old in saved.keys() - listed if saved[old] != ["test"]}
    for new in unknown:
        if old := gone.get(PurePosixPath(new).name):
            raise InputError(
                f"{cohort.name} lists {new}, which may be the {saved[old][0]} case {old} of {path}. If so, "
                "list the files as they were in training. If all are new, add a column split that says test."
            )
    if unknown:
        logger.warning("%d of %d cases are not in %s, and count as test.", len(unknown), len(listed), path)


def _ties(case: Case) -> list[tuple[str, str]]:
    """What a case must not share with one in another split."""
    patient = [("patient", case.patient.casefold())] if case.patient else []
    images = [image for image in (case.scan, *case.channels) if isinstance(image, Path | Scan)]
    return patient + [("image", image.digest if isinstance(image, Scan) else str(image)) for image in images]


def tied_groups(cases: Sequence[Case]) -> list[list[int]]:
    """The indices of cases that share a patient or an image, directly or through others."""
    groups = DisjointSet(range(len(cases)))
    first: dict[tuple[str, str], int] = {}
    for index, case in enumerate(cases):
        for tie in _ties(case):
            groups.merge(index, first.setdefault(tie, index))
    return [sorted(group) for group in groups.subsets()]
