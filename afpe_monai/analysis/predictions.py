"""Predictions beside their true values, and the file predictions.csv."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from afpe_monai.errors import InputError
from afpe_monai.tables import Row, Table, is_missing, name_key, read_table, write_table
from afpe_monai.tasks import Task, build_task
from afpe_monai.tasks.segmentation import CASE_METRICS, UNITS, Segmentation

OWN_COLUMNS = (
    "group",
    "image",
    "mask_label",
    "label_name",
    "unfamiliar",
    "synthetic",
    "not_learned",
    "fold",
    "segmentation",
    "note",
)
EXTRAS = ("uncalibrated", "positive", "low", "high")
OWN_PREFIXES = tuple(f"{name}_" for name in ("pred", "true", "disagreement", *CASE_METRICS, *EXTRAS))
logger = logging.getLogger(__name__)

ROUNDING = 0.05  # How far from 1 the class probabilities of a case may sum, once rounded for a file.
_SUMMARY_IDS = frozenset(
    {"total", "totals", "subtotal", "grandtotal", "sum", "count", "mean", "average", "avg", "median", "std"}
)
_TOTAL_ROUNDING = 1e-3  # Relative. A spreadsheet saves a total as rounded as it shows it.
_FEWEST_SUMMED_ROWS = 4  # With fewer, a case may well equal their sum.


@dataclass(frozen=True, eq=False)
class Predictions:
    """What a network said about some cases.

    Attributes:
        predicted: Shape (cases, outputs). Probabilities for classes. A case that was given no number has a
            row of NaN, and the reason in `facts["note"]`.
        true: The same shape, one-hot for multiclass and NaN where unknown. `None` without labels.
        groups: Each case's patient, where known. A case with an empty one stands alone.
        synthetic: Whether the cases, or those that the network learned from, are phantoms.
        unlearned: The outputs that training could not learn, which get no score.
        facts: Further columns of the file, such as each case's label in its mask.
        unfamiliar: Why each case is unlike those of training, or "". `None` where the bundle cannot tell.
        measures: For a segmentation, each of `CASE_METRICS` for each case and structure.
        extras: Some of `EXTRAS` for each case and output: the probability before the temperature, whether
            it reaches the threshold, and the ends of the prediction interval.
        label_maps: Each case's label map on its scan's own grid, or `None`. Never written to the file.
        features: Each case's features before the network's head, or `None`. Never written to the file.
    """

    task: Task
    ids: list[str]
    predicted: np.ndarray
    true: np.ndarray | None = None
    groups: list[str] | None = None
    synthetic: bool = False
    unlearned: tuple[str, ...] = ()
    facts: Mapping[str, Sequence[object]] = field(default_factory=dict)
    unfamiliar: list[str] | None = None
    measures: Mapping[str, np.ndarray] = field(default_factory=dict)
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    label_maps: list[np.ndarray | None] | None = None
    features: list[np.ndarray | None] | None = None

    def __post_init__(self) -> None:
        shape = (len(self.ids), len(self.task.outputs))
        for name, values in (("predicted", self.predicted), ("true", self.true)):
            if values is not None and values.shape != shape:
                raise ValueError(f"{name} has shape {values.shape}, but the ids and outputs make {shape}.")
        for name in ("groups", "label_maps", "features"):
            if (values := getattr(self, name)) is not None and len(values) != len(self.ids):
                raise ValueError(f"There are {len(values)} {name} for {len(self.ids)} ids.")
        if self.task.gives_probabilities and self.true is not None and not _holds_only(self.true, 0, 1):
            raise InputError("The true value of a class must be 0, 1 or unknown.")

    @property
    def notes(self) -> list[str]:
        return [str(note or "") for note in self.facts.get("note", [""] * len(self.ids))]

    @property
    def withheld(self) -> np.ndarray:
        """Which cases were given no number, for a stated reason. NaN without one is a network's failure."""
        return np.isnan(self.predicted).all(axis=1) & np.array(list(map(bool, self.notes)), dtype=bool)

    def answered(self) -> "Predictions":
        """Without the `withheld` cases, unless no other is left."""
        withheld = self.withheld
        return self.take(np.flatnonzero(~withheld).tolist()) if 0 < withheld.sum() < len(withheld) else self

    def take(self, rows: Sequence[int], columns: Sequence[int] | None = None) -> "Predictions":
        """These cases, in this order. `columns` reorder the arrays alone, and not the task's outputs."""
        cells = np.ix_(rows, range(len(self.task.outputs)) if columns is None else columns)

        def pick(values: Sequence[Any] | None) -> Any:
            return None if values is None else [values[row] for row in rows]

        return replace(
            self,
            ids=pick(self.ids),
            predicted=self.predicted[cells],
            true=None if self.true is None else self.true[cells],
            groups=pick(self.groups),
            facts={name: pick(values) for name, values in self.facts.items()},
            unfamiliar=pick(self.unfamiliar),
            measures={name: values[cells] for name, values in self.measures.items()},
            extras={name: values[cells] for name, values in self.extras.items()},
            label_maps=pick(self.label_maps),
            features=pick(self.features),
        )

    def describe(self, row: int) -> str:
        """One case's prediction in a few words, with its note."""
        note = self.facts["note"][row] if "note" in self.facts else ""
        if np.isnan(self.predicted[row]).all():
            return str(note or "No prediction")
        called = [name for name, is_positive in self.decided(row).items() if is_positive]
        decision = f"Above threshold: {', '.join(called) or 'none'}" * ("positive" in self.extras)
        return ". ".join(filter(None, [self.task.describe(self.predicted[row]), decision, str(note)]))

    def decided(self, row: int) -> dict[str, bool]:
        """For each class that has a threshold, whether this case reaches it."""
        flags = self.extras["positive"][row] if "positive" in self.extras else ()
        return {
            name: bool(flag) for name, flag in zip(self.task.outputs, flags, strict=False) if flag in (0, 1)
        }

    def write(self, path: Path) -> None:
        columns: dict[str, list | np.ndarray] = {"id": self.ids}
        if self.groups and any(self.groups):
            columns["group"] = self.groups
        columns |= {name: list(values) for name, values in self.facts.items()}
        for index, name in enumerate(self.task.columns):
            columns[f"pred_{name}"] = self.predicted[:, index]
        if self.true is not None:
            for name, true in zip(self.task.columns, self.true.T, strict=True):
                columns[f"true_{name}"] = _with_whole_flags(true)
        for extra, values in self.extras.items():
            for name, own in zip(self.task.columns, values.T, strict=True):
                columns[f"{extra}_{name}"] = _with_whole_flags(own)
        for metric, values in self.measures.items():
            columns |= {f"{metric}_{name}": values[:, index] for index, name in enumerate(self.task.outputs)}
        if self.unfamiliar is not None:
            columns["unfamiliar"] = [int(bool(reason)) for reason in self.unfamiliar]
        if self.synthetic:
            columns["synthetic"] = ["yes"] * len(self.ids)
        if self.unlearned:
            columns["not_learned"] = ["|".join(self.unlearned)] * len(self.ids)
        write_table(path, list(columns), zip(*columns.values(), strict=True))


def _with_whole_flags(values: np.ndarray) -> list[Any]:
    return [int(value) if value in (0, 1) else value for value in values]


def join_predictions(parts: Sequence[Predictions]) -> Predictions:
    """The cases of all `parts`, which share a task."""
    first = parts[0]

    def arrays(kind: str, stand_in: Callable[[Predictions, str], np.ndarray]) -> dict[str, np.ndarray]:
        names = dict.fromkeys(name for part in parts for name in getattr(part, kind))
        return {
            name: np.concatenate([getattr(part, kind).get(name, stand_in(part, name)) for part in parts])
            for name in names
        }

    def missing(part: Predictions, name: str) -> np.ndarray:
        return part.predicted if name == "uncalibrated" else np.full_like(part.predicted, np.nan)

    def listed(own: Callable[[Predictions], Sequence[Any] | None], blank: object) -> Any:
        cells = [cell for part in parts for cell in own(part) or [blank] * len(part.ids)]
        return cells if any(map(own, parts)) else None

    groups = listed(lambda part: part.groups, "") or []
    facts = dict.fromkeys(name for part in parts for name in part.facts)
    flagged = all(part.unfamiliar is not None for part in parts)
    return Predictions(
        first.task,
        [name for part in parts for name in part.ids],
        np.concatenate([part.predicted for part in parts]),
        None if first.true is None else np.concatenate([part.true for part in parts]),
        groups if any(groups) else None,
        any(part.synthetic for part in parts),
        tuple(name for name in first.task.outputs if any(name in part.unlearned for part in parts)),
        {name: listed(lambda part: part.facts.get(name), "") or [] for name in facts},  # noqa: B023
        [reason for part in parts for reason in part.unfamiliar or ()] if flagged else None,
        arrays("measures", missing),
        arrays("extras", missing),
        listed(lambda part: part.label_maps, None),
        listed(lambda part: part.features, None),
    )


def holds_predictions(path: Path) -> bool:
    """Whether `path` has only the columns of `Predictions.write`, and so holds nothing of a user's."""
    try:
        first, *others = read_table(path, ["id"]).columns
    except InputError:
        return False
    unknown = [name for name in others if name not in OWN_COLUMNS and not name.startswith(OWN_PREFIXES)]
    return first == "id" and not unknown and any(name.startswith("pred_") for name in others)


def read_predictions(path: Path, task: Task | None = None) -> Predictions:
    """Read a predictions.csv. Without its `task`, its columns and values say what that is."""
    table = read_table(path, ["id"])
    predicted_columns, true_columns = _prefixed(table, "pred_"), _prefixed(table, "true_")
    if not predicted_columns:
        raise InputError(f"{path} has no column pred_NAME. It has: {', '.join(table.columns)}.")
    if true_columns and (unpaired := sorted(predicted_columns.keys() ^ true_columns.keys())):
        raise InputError(f"{path} needs both pred_{unpaired[0]} and true_{unpaired[0]}, and has only one.")
    ids = table.column("id")
    table = _without(table, [row for row in table.rows if name_key(row[ids]).rstrip(":") in _SUMMARY_IDS])
    if not table.rows:
        raise InputError(f"{path} has no cases under its header.")

    outputs = tuple(predicted_columns)
    predicted = _numbers(table, [predicted_columns[name] for name in outputs])
    true = _numbers(table, [true_columns[name] for name in outputs]) if true_columns else None
    if true is not None and np.isinf(true).any():
        raise InputError(f"{path} has an infinite true value. Leave an unknown one empty.")
    if true is not None and _ends_in_summary(predicted, true, has_id=bool(table.rows[-1][ids])):
        table, predicted, true = _without(table, table.rows[-1:]), predicted[:-1], true[:-1]
    groups = ["" if is_missing(group) else group for group in _texts(table, "group")]
    segmentation, measures = _segmentation_in(table, outputs) or (None, {})
    task = task or segmentation or build_task(_infer_kind(path, predicted, true), outputs)
    extras = {extra: _prefixed(table, f"{extra}_") for extra in EXTRAS}
    return Predictions(
        task,
        _texts(table, "id"),
        predicted,
        true,
        groups if any(groups) else None,
        any(mark.lower() in ("yes", "true", "1") for mark in _texts(table, "synthetic")),
        tuple(
            name
            for name in task.outputs
            if any(f"|{name}|" in f"|{cell}|" for cell in _texts(table, "not_learned")[:1])
        ),
        {name: _texts(table, name) for name in ("fold", "note") if table.find(name)},
        ["flagged" * (cell == "1") for cell in _texts(table, "unfamiliar")] or None,
        measures,
        {
            extra: _numbers(table, [found[name] for name in outputs])
            for extra, found in extras.items()
            if found.keys() >= set(outputs)
        },
    )


def _segmentation_in(table: Table, columns: Sequence[str]) -> tuple[Task, dict[str, np.ndarray]] | None:
    """The task and each case's scores, if the table has sizes such as pred_liver_ml beside dice_liver."""
    names, units = zip(*(column.rpartition("_")[::2] for column in columns), strict=True)
    scores = {metric: _prefixed(table, f"{metric}_") for metric in CASE_METRICS}
    scores = {metric: found for metric, found in scores.items() if set(names) <= found.keys()}
    if "dice" not in scores or len(set(units)) > 1 or units[0] not in UNITS:
        return None
    measures = {metric: _numbers(table, [found[name] for name in names]) for metric, found in scores.items()}
    return Segmentation(names, unit=units[0]), measures


def _without(table: Table, summaries: list[Row]) -> Table:
    """Leave out the totals and means that people add in a spreadsheet, which would pass for cases."""
    for row in summaries:
        name = row[table.column("id")]
        logger.warning("%s: the row %r is left out, as it sums up the others.", table.where(row), name)
    return replace(table, rows=[row for row in table.rows if row not in summaries])


def _ends_in_summary(predicted: np.ndarray, true: np.ndarray, *, has_id: bool) -> bool:
    """Whether the last row holds the total of every column, or the mean of every column."""
    if len(true) <= _FEWEST_SUMMED_ROWS or _holds_only(true[-1], 0, 1) or np.isnan(predicted[-1]).all():
        return False
    values = np.hstack([predicted, true])
    values = values[:, np.isfinite(values[-1])]
    last, totals = values[-1], np.nansum(values[:-1], axis=0)
    if np.allclose(last, totals, rtol=_TOTAL_ROUNDING, atol=0):
        return True
    # A case may lie at the mean of a measurement, but not at that of zeros and ones.
    means = totals / np.maximum(1, (~np.isnan(values[:-1])).sum(axis=0))
    return (not has_id or _holds_only(true[:-1], 0, 1)) and np.allclose(last, means, atol=ROUNDING)


def _prefixed(table: Table, prefix: str) -> dict[str, str]:
    """The columns that start with `prefix`, by the rest of their name."""
    return {column[len(prefix) :]: column for column in table.columns if column.lower().startswith(prefix)}


def _texts(table: Table, name: str) -> list[str]:
    column = table.find(name)
    return [row[column] for row in table.rows] if column else []


def _numbers(table: Table, columns: list[str]) -> np.ndarray:
    def number(row: Row, column: str) -> float:
        # A network that diverged writes these.
        return float(row[column]) if row[column].lower() in ("inf", "-inf") else table.number(row, column)

    return np.array([[number(row, column) for column in columns] for row in table.rows])


def _infer_kind(path: Path, predicted: np.ndarray, true: np.ndarray | None) -> str:
    finite = predicted[np.isfinite(predicted).all(axis=1)]
    probabilities = ((finite >= 0) & (finite <= 1)).all()
    if true is None or np.isnan(true).all():
        if not probabilities:
            return "regression"
    elif not _holds_only(true, 0, 1):
        if probabilities and _holds_only(true, -1, 0, 1):
            raise InputError(f"{path} has true values of -1. Write 0 for absent, and nothing for unknown.")
        return "regression"
    elif not probabilities:
        raise InputError(
            f"{path} has true values of 0 and 1, so its predictions must be probabilities, 0 to 1."
        )

    one_hot = true is None or (true[~np.isnan(true).all(axis=1)].sum(axis=1) == 1).all()
    exclusive = predicted.shape[1] > 1 and np.allclose(finite.sum(axis=1), 1, rtol=0, atol=ROUNDING)
    return "multiclass" if one_hot and exclusive else "multilabel"


def _holds_only(true: np.ndarray, *values: int) -> bool:
    return bool(np.isin(true[~np.isnan(true)], values).all())
