"""Scores of predictions. Every case has a weight, so one formula serves a plain score and its bootstrap."""

from collections.abc import Callable, Mapping
from typing import Literal

import numpy as np
from scipy import sparse

from afpe_monai.analysis.predictions import Predictions
from afpe_monai.errors import InputError, unknown_name
from afpe_monai.tables import name_key
from afpe_monai.task import Task, TaskKind

# The first of each kind is its default.
METRICS: dict[TaskKind, tuple[str, ...]] = {
    "multiclass": ("auroc", "accuracy"),
    "multilabel": ("auprc", "auroc"),
    "regression": ("r2", "mae", "rmse"),
}

# Takes weights of shape (cases, resamples) and gives each metric's value in each resample.
Scorer = Callable[[np.ndarray], dict[str, np.ndarray]]


def score(predictions: Predictions) -> dict[str, float]:
    """Every metric of the task, overall and for each output. An undefined one is NaN."""
    scores = build_scorer(predictions)(np.ones((len(predictions.ids), 1)))
    return {name: float(values[0]) for name, values in scores.items()}


def default_metric(kind: TaskKind) -> str:
    return METRICS[kind][0]


def choose_metric(asked: str | None, task: Task) -> str:
    """The metric of `task` that `asked` names, in any spelling; by default its usual one."""
    if asked is None:
        return default_metric(task.kind)
    names = metric_names(task)
    matches = (
        [asked] if asked in names else [name for name in names if name_key(name) == name_key(str(asked))]
    )
    if not matches:
        raise unknown_name(f"{task.kind} metric", asked, names)
    return matches[0]


def higher_is_better(metric: str) -> bool:
    """The direction of a metric, overall (`mae`) or for one output (`mae_min`)."""
    known = dict.fromkeys(name for names in METRICS.values() for name in names)
    family = metric.partition("_")[0]
    if family not in known:
        raise unknown_name("metric", metric, known)
    return family not in ("mae", "rmse")


def headline(scores: Mapping[str, float], task: Task) -> dict[str, float]:
    """The scores worth printing: all of a regression's, and none of a single class."""
    if task.kind == "regression":
        return dict(scores)
    return {name: scores[name] for name in METRICS[task.kind]}


def metric_names(task: Task) -> list[str]:
    """The keys that `score` gives for `task`, in order."""
    overall = METRICS[task.kind]
    if task.kind == "regression" and len(task.outputs) == 1:
        return list(overall)
    by_output = [f"{name}_{output}" for name in overall if name != "accuracy" for output in task.outputs]
    return [*overall, *by_output]


def scorable_outputs(predictions: Predictions) -> np.ndarray:
    """Which outputs have two different known values, as AUROC, AUPRC and R² need."""
    return np.array([len(np.unique(true[~np.isnan(true)])) > 1 for true in known_truth(predictions).T])


def known_truth(predictions: Predictions) -> np.ndarray:
    if predictions.true is None:
        raise InputError("These predictions have no true values, so they cannot be scored. Add labels.")
    return np.asarray(predictions.true, dtype=np.float64)


def build_scorer(predictions: Predictions) -> Scorer:
    """Do all the sorting once, and return a function that scores any weighting of the cases."""
    task, true = predictions.task, known_truth(predictions)
    predicted = np.asarray(predictions.predicted, dtype=np.float64)
    names = metric_names(task)
    if not np.isfinite(predicted).all():
        return lambda weights: {name: np.full(weights.shape[1], np.nan) for name in names}

    build = _error_scorer if task.kind == "regression" else _ranking_scorer
    scorers = [build(*columns) for columns in zip(predicted.T, true.T, strict=True)]
    labelled = ~np.isnan(true).any(axis=1)
    correct = labelled & (predicted.argmax(axis=1) == true.argmax(axis=1))

    def scorer(weights: np.ndarray) -> dict[str, np.ndarray]:
        by_output = [output_scorer(weights) for output_scorer in scorers]
        scores = {}
        for name in by_output[0]:
            values = np.array([output_scores[name] for output_scores in by_output])
            scores[name] = _divide(np.nansum(values, axis=0), (~np.isnan(values)).sum(axis=0))
            scores |= {f"{name}_{output}": row for output, row in zip(task.outputs, values, strict=True)}
        if task.kind == "multiclass":
            scores["accuracy"] = _divide(correct @ weights, labelled @ weights)
        return {name: scores[name] for name in names}

    return scorer


def _ranking_scorer(predicted: np.ndarray, true: np.ndarray) -> Scorer:
    """AUROC and average precision of one class against the rest."""
    # Both change only at the score of a positive, so the cases can be pooled at and between those scores.
    positive, negative = np.flatnonzero(true == 1), np.flatnonzero(true == 0)
    thresholds = np.unique(-predicted[positive])

    def pool(cases: np.ndarray, side: Literal["left", "right"]) -> sparse.csr_array:
        bins = thresholds.searchsorted(-predicted[cases], side)
        return sparse.csr_array((np.ones(len(cases)), (bins, cases)), shape=(len(thresholds) + 1, len(true)))

    positives_at = pool(positive, "left")
    negatives_reaching, negatives_exceeding = pool(negative, "left"), pool(negative, "right")

    def scorer(weights: np.ndarray) -> dict[str, np.ndarray]:
        hits = positives_at @ weights
        at_or_above = (negatives_reaching @ weights).cumsum(axis=0)
        above = (negatives_exceeding @ weights).cumsum(axis=0)
        recalled = hits.cumsum(axis=0)
        positives, negatives = recalled[-1], at_or_above[-1]
        pairs_lost = (hits * (above + at_or_above)).sum(axis=0) / 2  # A tie counts half.
        precision = recalled / np.maximum(recalled + at_or_above, 1)
        return {
            "auroc": 1 - _divide(pairs_lost, positives * negatives),
            "auprc": _divide((hits * precision).sum(axis=0), positives * (negatives > 0)),
        }

    return scorer


def _error_scorer(predicted: np.ndarray, true: np.ndarray) -> Scorer:
    """R², MAE and RMSE of one output."""
    known = ~np.isnan(true)
    error = np.where(known, predicted - true, 0)
    centred = np.where(known, true - (true[known].mean() if known.any() else 0), 0)
    terms = np.array([known, np.abs(error), error**2, centred, centred**2])

    def scorer(weights: np.ndarray) -> dict[str, np.ndarray]:
        count, absolute_error, squared_error, total, squares = terms @ weights
        variation = squares - _divide(total**2, count)
        variation[variation <= 1e-12 * squares] = 0  # What rounding leaves of a constant.
        return {
            "r2": 1 - _divide(squared_error, variation),
            "mae": _divide(absolute_error, count),
            "rmse": np.sqrt(_divide(squared_error, count)),
        }

    return scorer


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.nan)
