"""Splitting cases by patient: into training, validation and test, or into folds."""

import hashlib
import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from sklearn.model_selection import StratifiedGroupKFold

from afpe_monai.data.cases import SPLITS, Case, Cohort
from afpe_monai.data.identity import case_digest, location_digest, scan_digest
from afpe_monai.data.scan import Scan
from afpe_monai.data.sources.patients import BY_CASE, assign_patients, patient_key
from afpe_monai.errors import InputError, Problems, caveat, list_problems, unknown_name
from afpe_monai.tables import Row, Table, is_missing, name_key, parse_number, read_table, write_table
from afpe_monai.tasks import Task

logger = logging.getLogger(__name__)

SHARES = {"train": 0.70, "val": 0.15, "test": 0.15}
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

Listed = list[tuple[str | None, Case]]  # Each case after its split, if the data gives one.
MOST_FOLDS = 100
Folds = dict[str, list[Case]]


def read_split_name(table: Table, row: Row, column: str) -> str:
    """The cell as one of `SPLITS`."""
    if split := SPLIT_NAMES.get(name_key(row[column])):
        return split
    raise InputError(f"{table.where(row)}: unknown split {row[column]!r}. Write train, val or test.")


def make_cohort(name: str, task: Task, listed: Listed, seed: int) -> Cohort:
    """Put each case into its listed split, and draw one for the rest. A missing val is taken from train."""
    splits = {split: [case for given, case in listed if given == split] for split in SPLITS}
    if unassigned := [case for given, case in listed if given is None]:
        drawn = draw_split(unassigned, task, SPLITS, seed)
    elif splits["train"] and not splits["val"]:
        drawn = draw_split(splits["train"], task, ("train", "val"), seed)
    else:
        drawn = {}
    return Cohort(name, task, splits | drawn, generated_split=bool(drawn), lists_test="test" not in drawn)


def split_by_patient(
    name: str,
    task: Task,
    listed: Listed,
    seed: int,
    column: str | None,
    setting: str | None,
    *,
    trained: bool,
) -> Cohort:
    """`make_cohort` for a user's own cases. `column` and `setting` are those of `assign_patients`.

    Before training, a listed split that puts a patient on two sides is refused.
    """
    cases, grouped_by = assign_patients([case for _, case in listed], task, column, setting)
    cohort = make_cohort(name, task, [(s, case) for (s, _), case in zip(listed, cases, strict=True)], seed)
    if setting == BY_CASE and all(split for split, _ in listed):
        note_leaks(Cohort(name, task, {s: [case for given, case in listed if given == s] for s in SPLITS}))
    elif not trained and (leaks := _find_leaks(cohort)):
        raise InputError(
            list_problems(
                f"The split of {name} puts these on two sides, so its scores would be too high. Move them, "
                f"or remove the split. To reproduce a published one, give --patient_column {BY_CASE}.",
                leaks,
            )
        )
    if not grouped_by and len(_listed_folds([*cohort.splits["train"], *cohort.splits["val"]])) > 1:
        grouped_by = "the data set's own folds" * ("val" not in dict(listed))
    if not grouped_by:
        caveat("No patient is known, so each case counts as a patient of its own.")
    return replace(cohort, grouped_by=grouped_by)


def draw_split(cases: Sequence[Case], task: Task, splits: Sequence[str], seed: int) -> dict[str, list[Case]]:
    """Assign whole groups so that each stratum is spread as `SHARES` says, whatever the order of `cases`."""
    cases = sorted(cases, key=lambda case: case.id)
    if len(splits) > 1 and len(folds := _listed_folds(cases)) > 1 and not any(c.patient for c in cases):
        # Only the folds know who belongs together, so one is held out whole.
        last = folds.pop(sorted(folds)[seed % len(folds)])
        return draw_split(list(chain(*folds.values())), task, splits[:-1], seed) | {splits[-1]: last}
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


def _listed_folds(cases: Sequence[Case]) -> dict[str, list[Case]]:
    """The cases by their cell under `fold`, if each has one."""
    folds = defaultdict(list)
    for case in cases:
        cell = next((cell for name, cell in case.cells.items() if name_key(name) == "fold"), "")
        if is_missing(cell):
            return {}
        folds[patient_key(cell)].append(case)
    return folds


def _find_leaks(cohort: Cohort) -> list[str]:
    """A line for each patient or image that lies in several splits."""
    splits: dict[tuple[str, str], dict[str, Case]] = defaultdict(dict)
    for split, cases in cohort.splits.items():
        for case in cases:
            for tie in _ties(case):
                splits[tie][split] = case
    return [
        f"{kind} {case.patient if kind == 'patient' else case.id}: {' and '.join(found)}"
        for (kind, _), found in splits.items()
        for case in list(found.values())[1:2]
    ]


def note_leaks(cohort: Cohort) -> Cohort:
    """Give a caveat if a patient or an image lies in several splits. The cohort then claims no grouping."""
    if not (leaks := _find_leaks(cohort)):
        return cohort
    caveat(
        f"DATA LEAK: {len(leaks)} patient(s) or image(s) lie in several splits, so scores may be too high.",
        list_problems("", leaks),
    )
    return replace(cohort, grouped_by="")


def for_evaluation(cohort: Cohort, split_file: Path | None, learned_file: Path | None) -> Cohort:
    """`cohort`, with all that a model has not seen as its test split, unless the data lists one.

    Args:
        split_file: The split that the model's training saved, if it did.
        learned_file: The model's list of training cases, if it has one.
    """
    if cohort.lists_test:
        return with_saved_split(cohort, split_file, 0)
    learned = set()
    if learned_file and learned_file.is_file():
        learned = {row.cells.get("content") for row in read_table(learned_file).rows} - {None, ""}
    if split_file and split_file.is_file():
        cohort = apply_split(cohort, split_file)
    else:
        cohort = replace(cohort, splits={"train": [], "val": [], "test": cohort.every_case()})
        if not learned:
            caveat("The model has no record of its training cases, so all listed cases count as new.")
    listed = sorted(
        ((case, split) for split in SPLITS for case in cohort.splits[split]), key=lambda p: p[0].id
    )
    seen = ["train" if learned and scan_digest(case.scan) in learned else split for case, split in listed]
    for group in tied_groups([case for case, _ in listed]):
        first = min((seen[row] for row in group), key=SPLITS.index)
        for row in group:
            seen[row] = first if seen[row] == "test" else seen[row]
    splits = {s: [case for (case, _), own in zip(listed, seen, strict=True) if own == s] for s in SPLITS}
    if left_out := len(cohort.splits["test"]) - len(splits["test"]):
        caveat(f"{left_out} case(s) are not scored, since the model has seen them or their patient.")
    return replace(cohort, splits=splits)


def write_split(path: Path, cohort: Cohort) -> None:
    rows = []
    for split, cases in cohort.splits.items():
        for case in cases:
            content = "" if cohort.synthetic else case_digest(case)
            rows.append((case.id, split, case.patient, content, content and location_digest(case)))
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
        caveat(f"{len(overruled)} cases keep the split that they had in training, and not the listed one.")
    return replace(
        cohort,
        overruled=tuple(overruled),
        splits={s: sorted(cases, key=lambda case: case.id) for s, cases in splits.items()},
    )


def _match_contents(
    cohort: Cohort, saved: Mapping[str, Sequence[tuple[str, str]]], names: Set[str], path: Path
) -> dict[str, list[str]]:
    """By today's id, the saved splits of each case whose files hold what they held, or lie where they lay."""
    matched, changed, listed = {}, 0, [case for cases in cohort.splits.values() for case in cases]
    for case in listed:
        same_content = saved.get(case_digest(case))
        if rows := same_content or saved.get(location_digest(case)):
            matched[case.id] = [split for name, split in rows if name == case.id] or [rows[0][1]]
            changed += not same_content
    if changed:
        caveat(
            f"The files of {changed} cases have changed since training. They keep their split.",
            "If they are new patients, score them with --split all.",
        )
    new = [case.id for case in listed if case.id not in matched]
    if (alike := sum(name in names for name in new)) or (new and matched):  # All new is an external test.
        remark = f"{alike} of them have the name of a case there, but lie elsewhere with other contents."
        _note_new_cases(len(new), len(listed), path, remark * bool(alike))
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
        _note_new_cases(len(unknown), len(listed), path)


def _note_new_cases(count: int, total: int, path: Path, remark: str = "") -> None:
    caveat(f"{count} of {total} cases are not in {path.name}, and count as test. {remark}".strip())


def _ties(case: Case) -> list[tuple[str, str]]:
    """What a case must not share with one in another split."""
    patient = [("patient", patient_key(case.patient))] if case.patient else []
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


def held_back(cohort: Cohort) -> list[Case]:
    """The test split that the data itself names, which joins no fold."""
    return cohort.splits["test"] if cohort.lists_test or not cohort.generated_split else []


def make_folds(cohort: Cohort, by: int | str, seed: int) -> Folds:
    """The cases of each fold, by its name. `by` is their number, or the column that names them."""
    pooled = replace(cohort, splits=cohort.splits | {"test": []}) if held_back(cohort) else cohort
    cases = sorted(pooled.every_case(), key=lambda case: case.id)
    folds = _draw_folds(cohort, cases, by, seed) if isinstance(by, int) else _follow_column(cases, by)
    if not 2 <= len(folds) <= MOST_FOLDS:
        raise InputError(f"{by} gives {len(folds)} fold(s), where 2 to {MOST_FOLDS} are needed.")
    return folds


def hold_out(cohort: Cohort, fold: Mapping[str, Any] | None, seed: int) -> Cohort:
    """`cohort` with the fold number `fold["index"]` as its test split, and validation drawn from the rest."""
    if fold is None:
        return cohort
    folds = list(make_folds(cohort, fold["by"], seed).values())
    test = folds.pop(fold["index"])
    task = cohort.task if test[0].target else replace(cohort.task, outputs=())  # measured later, as Feret's
    splits = draw_split([case for cases in folds for case in cases], task, ("train", "val"), seed)
    return replace(cohort, splits=splits | {"test": test}, generated_split=True, lists_test=False)


def cells_of(cases: Sequence[Case], column: str) -> list[str]:
    """Each case's cell in a column of its manifest, in any spelling."""
    if not all(case.cells for case in cases):
        raise InputError(f"Only a manifest has columns such as {column}. List the cases in one.")
    names = {name_key(name): name for name in cases[0].cells}
    if name_key(column) not in names:
        raise unknown_name("column", column, names.values())
    return [case.cells[names[name_key(column)]].strip() for case in cases]


def fold_column(cohort: Cohort) -> str | None:
    cells = next((case.cells for split in SPLITS for case in cohort.splits[split]), {})
    return next((name for name in cells if name_key(name) == "fold"), None)


def check_classes(cohort: Cohort, folds: Folds, are_drawn: bool) -> None:
    """Name each class or structure that too few patients have."""
    if not (cohort.task.gives_probabilities or cohort.task.is_dense):
        return
    cases = [case for own in folds.values() for case in own]
    has = np.array([case.target for case in cases], float) > 0
    patients = np.sum([has[group].any(axis=0) for group in tied_groups(cases)], axis=0)
    in_folds = np.sum(
        [(np.array([c.target for c in own], float) > 0).any(axis=0) for own in folds.values()], 0
    )
    counts = list(zip(cohort.task.outputs, patients, in_folds, strict=True))
    if are_drawn and (rare := [f"{name}: {n} patient(s)" for name, n, _ in counts if 0 < n < len(folds)]):
        hint = "Use fewer folds, merge these with others, or leave them out"
        raise InputError(list_problems(f"These are too rare for {len(folds)} folds. {hint}:", rare))
    if alone := [name for name, _, count in counts if count == 1]:
        logger.warning(
            "Only one fold has %s, whose model cannot learn it. It gets no score.", ", ".join(alone)
        )


def _draw_folds(cohort: Cohort, cases: Sequence[Case], count: int, seed: int) -> Folds:
    groups = tied_groups(cases)
    if not 2 <= count <= min(len(groups) // 2, MOST_FOLDS):
        raise InputError(
            f"{len(groups)} patients allow 2 to {min(len(groups) // 2, MOST_FOLDS)} folds, not {count}."
        )
    patient = np.empty(len(cases), int)
    for number, group in enumerate(sorted(groups)):
        patient[group] = number
    targets = np.array([case.target or () for case in cases], float)
    strata = np.array(cohort.task.strata(targets) if targets.size else [""] * len(cases))
    if np.unique(strata, return_counts=True)[1].max() < count:
        strata[:] = ""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # `check_classes` names rare ones
        splits = list(
            StratifiedGroupKFold(count, shuffle=True, random_state=seed).split(patient, strata, patient)
        )
    return {str(number): [cases[row] for row in rows] for number, (_, rows) in enumerate(splits) if len(rows)}


def _follow_column(cases: Sequence[Case], column: str) -> Folds:
    cells = cells_of(cases, column)
    if empty := [case.id for case, cell in zip(cases, cells, strict=True) if is_missing(cell)]:
        raise InputError(
            list_problems(f"These cases have no {column}. Give them one, or the split test:", empty)
        )
    keys = [
        (0, n, "") if (n := parse_number(cell)) is not None else (1, 0, cell.casefold()) for cell in cells
    ]
    divided = [
        f"{cases[group[0]].patient or cases[group[0]].id}: {', '.join(sorted({cells[row] for row in group}))}"
        for group in tied_groups(cases)
        if len({keys[row] for row in group}) > 1
    ]
    if divided:
        hint = f"Give each one {column}, or remove that column, or nnU-Net's splits_final.json"
        raise InputError(list_problems(f"These patients would be in several folds. {hint}:", divided))
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return {cells[rows[key][0]]: [cases[row] for row in rows[key]] for key in sorted(rows)}
