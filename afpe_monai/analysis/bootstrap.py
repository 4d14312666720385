"""How much a score depends on which cases happened to be in the test set."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from afpe_monai.analysis.metrics import build_scorer
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.errors import InputError
from afpe_monai.tasks.scorers import Scorer

FEW_UNITS = 30
MAX_RESAMPLES = 100_000
WEIGHTS_PER_BATCH = 1_000_000  # Bounds the memory, whatever the number of cases and resamples.


@dataclass(frozen=True, eq=False)
class Estimate:
    """A number, and the same number in each resample. It is NaN where it is undefined."""

    value: float
    replicates: np.ndarray
    stated_interval: tuple[float, float] | None = None  # where the resamples cannot give one

    @property
    def defined(self) -> np.ndarray:
        return self.replicates[np.isfinite(self.replicates)]

    @property
    def mean(self) -> float:
        return float(self.defined.mean()) if len(self.defined) > 1 else math.nan

    @property
    def std(self) -> float:
        return float(self.defined.std(ddof=1)) if len(self.defined) > 1 else math.nan

    @property
    def ci95(self) -> tuple[float, float]:
        if self.stated_interval or len(self.defined) < 2:
            return self.stated_interval or (math.nan, math.nan)
        low, high = np.percentile(self.defined, [2.5, 97.5])
        return float(low), float(high)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """The paired difference of two estimates that were made with the same cases and seed."""
        return Estimate(self.value - other.value, self.replicates - other.replicates)

    def to_json(self) -> dict[str, Any]:
        return {
            "value": finite_or_none(self.value),
            "mean": finite_or_none(self.mean),
            "std": finite_or_none(self.std),
            "ci95": [finite_or_none(bound) for bound in self.ci95],
        }


def finite_or_none(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None


def bootstrap(predictions: Predictions, *, resamples: int = 1000, seed: int = 0) -> dict[str, Estimate]:
    """Estimate every metric by drawing groups, or else cases, with replacement.

    The draws depend on the seed and on the set of ids and groups, not on the order of the rows.
    So two runs on the same cases are paired, and their estimates can be subtracted.
    """
    predictions = predictions.answered()
    return Resampler.of(predictions, resamples, seed)(build_scorer(predictions))


@dataclass(frozen=True, eq=False)
class Resampler:
    """Estimates what any scorer gives, each time with the same draws."""

    unit_of_case: np.ndarray
    resamples: int
    seed: int

    @classmethod
    def of(cls, predictions: Predictions, resamples: int, seed: int) -> Self:
        check_resamples(resamples)
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise InputError(f"seed must be a whole number from 0 up, not {seed!r}.")
        return cls(_unit_of_each_case(predictions), resamples, seed)

    def __call__(self, scorer: Scorer) -> dict[str, Estimate]:
        cases, units = len(self.unit_of_case), len(np.unique(self.unit_of_case))
        values = {name: float(value[0]) for name, value in scorer(np.ones((cases, 1))).items()}
        if units < 2:  # Every resample would be the same, which would pass for certainty.
            return {name: Estimate(value, np.full(self.resamples, np.nan)) for name, value in values.items()}
        random, batch_size = np.random.default_rng(self.seed), max(1, WEIGHTS_PER_BATCH // cases)
        batches = []
        for start in range(0, self.resamples, batch_size):
            draws = random.integers(units, size=(min(batch_size, self.resamples - start), units))
            counts = np.stack([np.bincount(draw, minlength=units) for draw in draws], axis=1, dtype=float)
            batches.append(scorer(counts[self.unit_of_case]))
        return {
            name: Estimate(value, np.concatenate([batch[name] for batch in batches]))
            for name, value in values.items()
        }


def check_resamples(resamples: int) -> None:
    if type(resamples) is not int or not 2 <= resamples <= MAX_RESAMPLES:
        raise InputError(f"resamples must be a whole number from 2 to {MAX_RESAMPLES:,}, not {resamples!r}.")


def count_units(predictions: Predictions) -> int:
    """How many things are resampled: the groups, and each case that has no group."""
    return len(np.unique(_unit_of_each_case(predictions.answered())))


def _unit_of_each_case(predictions: Predictions) -> np.ndarray:
    groups = predictions.groups or [""] * len(predictions.ids)
    keys = [
        f"group {group.casefold()}" if group else f"case {case}"
        for case, group in zip(predictions.ids, groups, strict=True)
    ]
    return np.unique(keys, return_inverse=True)[1]
