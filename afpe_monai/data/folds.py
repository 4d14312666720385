"""The folds of a cross-validation. They follow from the data and a seed, so each run finds the same ones."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from afpe_monai.data.cases import SPLITS, Case, Cohort
from afpe_monai.data.sources.splitting import draw_split, tied_groups
from afpe_monai.errors import InputError, list_problems, unknown_name
from afpe_monai.tables import is_missing, name_key, parse_number

logger = logging.getLogger(__name__)

MOST_FOLDS = 100
Folds = dict[str, list[Case]]


def held_back(cohort: Cohort) -> list[Case]:
    """The test split that the data itself names, which joins no fold."""
    return cohort.splits["test"] if cohort.lists_test or not cohort.generated_split else []


def make_folds(cohort: Cohort, by: int | str, seed: int) -> Folds:
    """The cases of each fold, by its name. `by` is their number, or the column that names them."""
    pooled = replace(cohort, splits=cohort.splits | {"test": []}) if held_back(cohort) else cohort
    cases = sorted(pooled.every_case(), key=lambda case: case.id)
    folds = _draw(cohort, cases, by, seed) if isinstance(by, int) else _follow(cases, by)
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
        mend = "Use fewer folds, merge these with others, or leave them out"
        raise InputError(list_problems(f"These are too rare for {len(folds)} folds. {mend}:", rare))
    if alone := [name for name, _, count in counts if count == 1]:
        logger.warning(
            "Only one fold has %s, whose model cannot learn it. It gets no score.", ", ".join(alone)
        )


def _draw(cohort: Cohort, cases: Sequence[Case], count: int, seed: int) -> Folds:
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


def _follow(cases: Sequence[Case], column: str) -> Folds:
    cells = cells_of(cases, column)
    if empty := [case.id for case, cell in zip(cases, cells, strict=True) if is_missing(cell)]:
        raise InputError(
            list_problems(f"These cases have no {column}. Give them one, or the split test:", empty)
        )
    keys = [
        (0, n, "") if (n := parse_number(cell)) is not None else (1, 0, cell.casefold()) for cell in cells
    ]
    torn = [
        f"{cases[group[0]].patient or cases[group[0]].id}: {', '.join(sorted({cells[row] for row in group}))}"
        for group in tied_groups(cases)
        if len({keys[row] for row in group}) > 1
    ]
    if torn:
        mend = f"Give each one {column}, or remove that column, or nnU-Net's splits_final.json"
        raise InputError(list_problems(f"These patients would be in several folds. {mend}:", torn))
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return {cells[rows[key][0]]: [cases[row] for row in rows[key]] for key in sorted(rows)}
