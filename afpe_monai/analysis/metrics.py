"""Scores of predictions."""

import numpy as np

from afpe_monai.analysis.predictions import Predictions
from afpe_monai.tasks.scorers import Scorer


def score(predictions: Predictions) -> dict[str, float]:
    """Every metric of the task, overall and for each output. An undefined one is NaN."""
    scores = build_scorer(predictions)(np.ones((len(predictions.ids), 1)))
    return {name: float(scores[name][0]) for name in predictions.task.metric_names}


def build_scorer(predictions: Predictions) -> Scorer:
    """Do all the sorting once, and return a function that scores any weighting of the cases."""
    names, true = predictions.task.metric_names, predictions.truth
    predicted = np.where(predictions.withheld[:, None], 0, np.asarray(predictions.predicted, np.float64))
    if not np.isfinite(predicted).all():
        return lambda weights: {name: np.full(weights.shape[1], np.nan) for name in names}
    return predictions.task.scorer(predicted, true, predictions.unlearned, **predictions.measures)
