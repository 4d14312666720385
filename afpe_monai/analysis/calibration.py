"""What is fitted to the validation split: a temperature, thresholds and conformal intervals."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

import numpy as np
from scipy import optimize, special
from sklearn.metrics import roc_curve

from afpe_monai.analysis.predictions import Predictions
from afpe_monai.tasks import Multiclass, Task

TEMPERATURES = (0.2, 20.0)
COVERAGE = 0.9


@dataclass(frozen=True)
class Calibration:
    """Each list has an entry for each output, `None` where validation had too few cases.

    Attributes:
        calibration_temperature: That of the probabilities which the thresholds are for.
        sensitivity: What the thresholds were to reach. Without it they maximise Youden's index.
        margins: The half-widths of prediction intervals that should hold `COVERAGE` of the true values.
    """

    calibration_temperature: float = 1.0
    sensitivity: float | None = None
    thresholds: Sequence[float | None] = ()
    margins: Sequence[float | None] = ()

    @classmethod
    def fit(cls, val: Predictions, temperature: float = 1.0, sensitivity: float | None = None) -> Self:
        """`val` holds the probabilities at `temperature`."""
        outputs = list(zip(val.predicted.T, val.truth.T, val.scorable, strict=True))
        if not val.task.gives_probabilities:
            patients = val.patients
            return cls(
                margins=[
                    conformal_margin(ours - true, patients) if ok else None for ours, true, ok in outputs
                ]
            )
        cuts = [choose_threshold(ours, true, sensitivity) if ok else None for ours, true, ok in outputs]
        return cls(temperature, sensitivity, cuts)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})

    def to_json(self) -> dict[str, Any]:
        return {"margins": self.margins} if self.margins else asdict(replace(self, margins=[]))

    def apply(self, predictions: Predictions, task: Task) -> Predictions:
        """Add each case's decisions and intervals. A readout may have other columns than its `task`."""
        extras, values = dict(predictions.extras), predictions.predicted
        if self.thresholds:
            cuts = np.array(self.thresholds, float)
            extras["positive"] = np.where(np.isnan(cuts) | np.isnan(values), np.nan, values >= cuts)
        known = dict(zip(task.columns, self.margins, strict=False))
        margins = np.array([known.get(name) for name in predictions.task.columns], float)
        if np.isfinite(margins).any():
            least = 0 if task.is_dense else -np.inf
            extras |= {"low": np.maximum(values - margins, least), "high": values + margins}
        return replace(predictions, extras=extras)


def fit_temperature(at: Callable[[float], Predictions]) -> float:
    """The temperature at which the true classes are likeliest.

    As in Platt's scaling, n labels are trusted to (n + 1) / (n + 2). Otherwise a validation split without
    an error would drive every probability to 0 or 1.
    """
    first = at(1.0)
    is_exclusive, true = isinstance(first.task, Multiclass), first.truth
    known = ~np.isnan(true) & (is_exclusive | first.scorable)
    doubt = 1 / (2 + (known.all(axis=1) if is_exclusive else known).sum())
    soft = np.where(true == 1, 1 - doubt, doubt / (true.shape[1] - 1 if is_exclusive else 1))

    def loss(log_temperature: float) -> float:
        ours = at(math.exp(log_temperature)).predicted.astype(float).clip(1e-37, 1 - 1e-7)
        terms = special.xlogy(soft, ours) + (0 if is_exclusive else special.xlog1py(1 - soft, -ours))
        return -float(terms[known].sum())

    best = optimize.minimize_scalar(loss, bounds=np.log(TEMPERATURES), options={"xatol": 1e-3})
    return float(f"{math.exp(best.x):.3g}")


def choose_threshold(predicted: np.ndarray, true: np.ndarray, sensitivity: float | None) -> float:
    """Midway between the last case that counts as positive and the next."""
    known = ~np.isnan(true)
    false_rate, recall, scores = (
        values[1:] for values in roc_curve(true[known], predicted[known], drop_intermediate=False)
    )
    best = int(np.argmax(recall - false_rate if sensitivity is None else recall >= sensitivity - 1e-9))
    return (float(scores[best]) + float(scores[min(best + 1, len(scores) - 1)])) / 2


def conformal_margin(errors: np.ndarray, patients: np.ndarray) -> float | None:
    """The error that a new patient's case stays within, with the chance `COVERAGE`.

    Hierarchical conformal prediction (Lee, Barber and Willett 2023): each patient has a weight of 1, shared
    among their cases, and the new patient's error is infinite. So it takes nine patients or more.
    """
    known = ~np.isnan(errors)
    _, patient, cases = np.unique(patients[known], return_inverse=True, return_counts=True)
    sizes = np.abs(errors[known])
    order = np.argsort(sizes)
    rank = np.cumsum(1 / cases[patient[order]]).searchsorted((len(cases) + 1) * COVERAGE - 1e-6)
    return float(sizes[order[rank]]) if rank < len(sizes) else None
