"""Scores in which every case has a weight, so that one formula serves a plain score and its bootstrap."""

from collections.abc import Callable, Mapping
from typing import Literal

import numpy as np
from scipy import sparse

# Takes weights of shape (cases, resamples) and gives each metric's value in each resample.
Scorer = Callable[[np.ndarray], dict[str, np.ndarray]]


def ranking_scorer(predicted: np.ndarray, true: np.ndarray) -> Scorer:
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
            "auroc": 1 - divide(pairs_lost, positives * negatives),
            "auprc": divide((hits * precision).sum(axis=0), positives * (negatives > 0)),
        }

    return scorer


def error_scorer(predicted: np.ndarray, true: np.ndarray) -> Scorer:
    """R², MAE and RMSE of one output."""
    known = ~np.isnan(true)
    error = np.where(known, predicted - true, 0)
    centred = np.where(known, true - (true[known].mean() if known.any() else 0), 0)
    terms = np.array([known, np.abs(error), error**2, centred, centred**2])

    def scorer(weights: np.ndarray) -> dict[str, np.ndarray]:
        count, absolute_error, squared_error, total, squares = terms @ weights
        variation = squares - divide(total**2, count)
        variation[variation <= 1e-12 * squares] = 0  # What rounding leaves of a constant.
        return {
            "r2": 1 - divide(squared_error, variation),
            "mae": divide(absolute_error, count),
            "rmse": np.sqrt(divide(squared_error, count)),
        }

    return scorer


def mean_scorer(values: Mapping[str, np.ndarray]) -> Scorer:
    """The mean of each of these scores of the cases, without those that are NaN."""
    return lambda weights: {
        name: divide(np.nan_to_num(scores) @ weights, ~np.isnan(scores) @ weights)
        for name, scores in values.items()
    }


def divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.nan)
