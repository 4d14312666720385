"""Scores of predictions."""

import numpy as np

from afpe_monai.analysis.predictions import Predictions
from afpe_monai.errors import InputError
from afpe_monai.tasks.scorers import Scorer


def score(predictions: Predictions) -> dict[str, float]:
    """Every metric of the task, overall and for each output. An undefined one is NaN."""
    scores = build_scorer(predictions)(np.ones((len(predictions.ids), 1)))
    return {name: float(values[0]) for name, values in scores.items()}


def scorable_outputs(predictions: Predictions) -> np.ndarray:
    return predictions.task.varies(known_truth(predictions)) & ~np.isin(
        predictions.task.outputs, predictions.unlearned
    )


def known_truth(predictions: Predictions) -> np.ndarray:
    """The true values that scores rest on: NaN where unknown, and for a case that was given no number."""
    if predictions.true is None:
        raise InputError("These predictions have no true values, so they cannot be scored. Add labels.")
    return np.where(predictions.withheld[:, None], np.nan, np.asarray(predictions.true, dtype=np.float64))


def build_scorer(predictions: Predictions) -> Scorer:
    """Do all the sorting once, and return a function that scores any weighting of the cases."""
    names, true = predictions.task.metric_names, known_truth(predictions)
    predicted = np.where(predictions.withheld[:, None], 0, np.asarray(predictions.predicted, np.float64))
    if not np.isfinite(predicted).all():
        return lambda weights: {name: np.full(weights.shape[1], np.nan) for name in names}
    scorer = predictions.task.scorer(predicted, true, predictions.unlearned, **predictions.measures)

    def score_in_order(weights: np.ndarray) -> dict[str, np.ndarray]:
        scores = scorer(weights)
        return {name: scores[name] for name in names}

    return score_in_order
