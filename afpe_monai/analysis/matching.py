"""Bringing several files of predictions onto the same cases, or saying how they differ."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from afpe_monai.analysis.predictions import Predictions, read_predictions
from afpe_monai.errors import InputError, list_problems

LABEL_TOLERANCE = 1e-5  # Relative. One file may hold in float32 what another holds in float64.


def read_runs(files: Sequence[Path]) -> dict[str, Predictions]:
    """Read `files` under distinct names, with the same cases, outputs, labels and groups in one order."""
    if not files:
        raise InputError("Give at least one predictions.csv.")
    for path, count in Counter(path.resolve() for path in files).items():
        if count > 1:
            raise InputError(f"{path} is given {count} times. Give each file once.")

    runs = {path: _read_scorable(path) for path in files}
    first = files[0]
    runs = {path: _align(run, path, runs[first], first) for path, run in runs.items()}
    groups = _merge_groups(runs)
    unlearned = tuple(dict.fromkeys(name for run in runs.values() for name in run.unlearned))
    # A case that one run gave no number is left out of all, so that they are scored on the same cases.
    reasons = np.full(len(runs[first].ids), "", dtype=object)
    for run in runs.values():
        reasons[run.withheld] = np.array(run.notes, dtype=object)[run.withheld]
    if reasons.all():
        raise InputError("No case has a prediction in every file. Their column note says why.")
    return {
        name: replace(
            run,
            predicted=np.where(reasons[:, None] == "", run.predicted, np.nan),
            facts={**run.facts, "note": reasons.tolist()},
            groups=groups,
            unlearned=unlearned,
        )
        for name, run in zip(name_runs(files), runs.values(), strict=True)
    }


def name_runs(files: Sequence[Path]) -> list[str]:
    """Each file's stem, behind as many of its folders as it takes to tell it from the others."""
    paths = [Path(os.path.normpath(path.absolute())) for path in files]
    bare = [path.with_suffix("").parts for path in paths]

    def name(path: Path, parts: tuple[str, ...]) -> str:
        for depth in range(1, len(parts) + 1):
            if sum(other[-depth:] == parts[-depth:] for other in bare) == 1:
                return "/".join(parts[-depth:])
        return path.as_posix()

    return list(map(name, paths, bare))


def _read_scorable(path: Path) -> Predictions:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the predictions.csv that `run evaluation` writes.")
    run = read_predictions(path)
    if run.true is None or np.isnan(run.true).all():
        raise InputError(f"{path} has no true values. Evaluate on labelled data, or add true_NAME columns.")
    if repeated := [repr(case) for case, count in Counter(run.ids).items() if count > 1]:
        raise InputError(
            list_problems(f"{path} needs one row for each case, but repeats these ids:", repeated)
        )
    failed = ~np.isfinite(run.predicted).all(axis=1) & ~run.withheld
    if broken := [repr(run.ids[row]) for row in np.flatnonzero(failed)]:
        raise InputError(
            list_problems(f"{path} has an empty, NaN or infinite prediction for these ids:", broken)
        )
    return run


def _align(run: Predictions, path: Path, reference: Predictions, reference_path: Path) -> Predictions:
    """`run` with its rows and columns in the order of `reference`."""
    both = f"{reference_path} and {path}"

    def positions(what: str, wanted: Sequence[str], present: Sequence[str]) -> list[int]:
        index = {name: position for position, name in enumerate(present)}
        only = {reference_path: set(wanted) - set(present), path: set(present) - set(wanted)}
        if problems := [f"only in {file}: {_some(names)}" for file, names in only.items() if names]:
            raise InputError(list_problems(f"{both} must have the same {what}:", problems))
        return [index[name] for name in wanted]

    columns = positions("outputs", reference.task.outputs, run.task.outputs)
    rows = positions("cases", reference.ids, run.ids)
    expected, true = np.asarray(reference.true, float), np.asarray(run.true, float)[np.ix_(rows, columns)]
    differing = np.argwhere(~np.isclose(true, expected, rtol=LABEL_TOLERANCE, atol=0, equal_nan=True))
    if len(differing):
        problems = [
            f"id {reference.ids[row]!r}, true_{reference.task.outputs[column]}: "
            f"{_label(expected[row, column])} against {_label(true[row, column])}"
            for row, column in differing
        ]
        raise InputError(list_problems(f"{both} must have the same true values:", problems))
    if run.task.kind != reference.task.kind:
        raise InputError(
            f"{reference_path} is {reference.task.kind}, but {path} is {run.task.kind}. "
            "Multiclass probabilities must sum to 1 in every row."
        )
    return replace(run.take(rows, columns), task=reference.task, true=reference.true)


def _merge_groups(runs: Mapping[Path, Predictions]) -> list[str] | None:
    """Each case's group from whichever files know it."""
    ids = next(iter(runs.values())).ids
    groups: dict[str, tuple[str, Path]] = {}
    for path, run in runs.items():
        for case, group in zip(ids, run.groups or (), strict=False):
            if group and groups.setdefault(case, (group, path))[0] != group:
                earlier, source = groups[case]
                raise InputError(
                    f"Case {case!r} is in group {earlier!r} in {source}, but in {group!r} in {path}. "
                    "Make them agree, or remove the group column from one file."
                )
    return [groups[case][0] if case in groups else "" for case in ids] if groups else None


def _some(names: set[str], shown: int = 5) -> str:
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(map(repr, sorted(names)[:shown])) + more


def _label(true: float) -> str:
    return "unknown" if np.isnan(true) else f"{true:.7g}"
