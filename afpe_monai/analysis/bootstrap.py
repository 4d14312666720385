"""How much a score depends on which cases happened to be in the test set.

The 95% intervals keep their level on few patients. Where none would, both ends are NaN.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from scipy import special, stats

from afpe_monai.analysis.predictions import Predictions, build_scorer
from afpe_monai.errors import InputError
from afpe_monai.tasks import Multiclass
from afpe_monai.tasks.base import Scorer, mean_scorer

Interval = tuple[float, float]
Scale = Literal["linear", "log", "logit"]

NO_INTERVAL: Interval = (math.nan, math.nan)
NORMAL_95 = float(special.ndtri(0.975))
FEWEST_PATIENTS = 10
FEWEST_IN_CLASS = 5
FEWEST_IN_SHARE = 3
SCALES: dict[str, Scale] = {
    "dice": "logit",
    "surfacedice": "logit",
    "hd95": "log",
    "mae": "log",
    "rmse": "log",
}
MAX_RESAMPLES = 100_000
WEIGHTS_PER_BATCH = 1_000_000  # Bounds the memory, whatever the number of cases and resamples.


@dataclass(frozen=True, eq=False)
class Estimate:
    """A number, and the same number in each resample. It is NaN where it is undefined."""

    value: float
    replicates: np.ndarray
    ci95: Interval = NO_INTERVAL

    @property
    def defined(self) -> np.ndarray:
        return self.replicates[np.isfinite(self.replicates)]

    @property
    def mean(self) -> float:
        return float(self.defined.mean()) if len(self.defined) > 1 else math.nan

    @property
    def std(self) -> float:
        return float(self.defined.std(ddof=1)) if len(self.defined) > 1 else math.nan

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
    resample = Resampler(predictions, resamples, seed)
    estimates = resample(build_scorer(predictions))
    for metric in predictions.task.metrics:
        rows = _informative_cases(predictions, metric)
        counts = np.array([resample.patients(own) for own in rows.T])
        # A mean over outputs is as uncertain as its rarest ones make it.
        scored = counts[counts > 0]
        overall = min(resample.patients(rows.sum(axis=1) > 0), len(scored) ** 2 / ((1 / scored).sum() or 1))
        names = [metric, *(f"{metric}_{output}" for output in predictions.task.outputs)]
        for name, patients in zip(names, [overall, *counts], strict=True):
            if name in estimates:
                interval = _interval(metric, estimates[name], round(patients, 9))
                estimates[name] = replace(estimates[name], ci95=interval)
    return {name: estimates[name] for name in predictions.task.metric_names}


def _informative_cases(predictions: Predictions, metric: str) -> np.ndarray:
    """For each output, the cases whose number limits how well `metric` is known."""
    true = predictions.truth
    if metric == "auroc":
        rarer = np.where((true == 1).sum(axis=0) <= (true == 0).sum(axis=0), true == 1, true == 0)
        # Two classes have one AUROC. If they are of one size, they must not count twice.
        return rarer[:, [0, 0]] if isinstance(predictions.task, Multiclass) and true.shape[1] == 2 else rarer
    if metric == "auprc":
        return true == 1
    return ~np.isnan(true + predictions.measures.get(metric, 0))


def _interval(metric: str, estimate: Estimate, patients: float) -> Interval:
    if metric in ("accuracy", "auprc"):  # Average precision as a share of the positives: Boyd et al. 2013.
        return wilson_interval(estimate.value, patients)
    if metric == "auroc":
        return auroc_interval(estimate.value, estimate.std, patients)
    if metric == "r2" and estimate.value < 1:
        logs = Estimate(math.log1p(-estimate.value), np.log1p(-estimate.defined[estimate.defined < 1]))
        low, high = student_interval(logs.value, logs.std, patients, "linear")
        return -math.expm1(high), -math.expm1(low)
    return student_interval(estimate.value, estimate.std, patients, SCALES.get(metric, "linear"))


class Resampler:
    """Estimates what any scorer gives, each time with the same draws. It leaves the intervals open."""

    def __init__(self, predictions: Predictions, resamples: int, seed: int) -> None:
        check_resamples(resamples)
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise InputError(f"seed must be a whole number from 0 up, not {seed!r}.")
        self.unit_of_case, self.resamples, self.seed = predictions.patients, resamples, seed

    def patients(self, cases: np.ndarray) -> float:
        """How many patients the selected cases are worth: fewer, if some have more cases (Kish 1965)."""
        sizes = np.bincount(self.unit_of_case[cases])
        return float(sizes.sum() ** 2 / max((sizes**2).sum(), 1))

    def share(self, successes: np.ndarray) -> Estimate:
        """The share of ones among the cases that are not NaN, with Wilson's interval."""
        estimate = self(mean_scorer({"share": successes}))["share"]
        return replace(estimate, ci95=wilson_interval(estimate.value, self.patients(~np.isnan(successes))))

    def __call__(self, scorer: Scorer) -> dict[str, Estimate]:
        cases, units = len(self.unit_of_case), len(np.unique(self.unit_of_case))
        values = {name: float(value[0]) for name, value in scorer(np.ones((cases, 1))).items()}
        if units < 2:  # Every resample would be the same, which would pass for certainty.
            return {name: Estimate(value, np.full(self.resamples, np.nan)) for name, value in values.items()}
        random, batch_size = np.random.default_rng(self.seed), max(1, WEIGHTS_PER_BATCH // cases)
        batches = []
        for start in range(0, self.resamples, batch_size):
            draws = random.integers(units, size=(min(batch_size, self.resamples - start), units))
            cells = draws * len(draws) + np.arange(len(draws))[:, None]  # in an array (units, resamples)
            counts = np.bincount(cells.ravel(), minlength=cells.size).reshape(units, -1).astype(float)
            batches.append(scorer(counts[self.unit_of_case]))
        return {
            name: Estimate(value, np.concatenate([batch[name] for batch in batches]))
            for name, value in values.items()
        }


def check_resamples(resamples: int) -> None:
    if type(resamples) is not int or not 2 <= resamples <= MAX_RESAMPLES:
        raise InputError(f"resamples must be a whole number from 2 to {MAX_RESAMPLES:,}, not {resamples!r}.")


def count_patients(predictions: Predictions) -> int:
    """How many things are resampled: the groups, and each case that has no group."""
    return len(np.unique(predictions.answered().patients))


def wilson_interval(share: float, patients: float) -> Interval:
    """Wilson's (1927) score interval. Unlike SciPy's, it takes counts that are not whole."""
    if patients < FEWEST_IN_SHARE or math.isnan(share):
        return NO_INTERVAL
    pull = NORMAL_95**2 / patients
    reach = math.sqrt(max(pull * share * (1 - share), 0) + pull**2 / 4)
    low, high = ((share + pull / 2 + side * reach) / (1 + pull) for side in (-1, 1))
    return max(0.0, min(low, share)), min(1.0, max(high, share))


def degrees_of_freedom(patients: float) -> float:
    """A third of the usual number, which is Satterthwaite's approximation for a kurtosis of 7.

    Errors and overlaps have long tails, so their spread is known less well than that of normal values.
    """
    return (patients - 1) / 3


def student_interval(value: float, error: float, patients: float, scale: Scale) -> Interval:
    """Student's interval from a bootstrap standard error, on a scale on which the score has no bounds."""
    if patients < FEWEST_PATIENTS or not error > 1e-9 * abs(value):
        return NO_INTERVAL
    return _around(value, _reach(error, patients, degrees_of_freedom(patients)), scale)


def auroc_interval(value: float, error: float, patients: float) -> Interval:
    """The logit interval (Qin and Hotilovac 2008), with the `patients` of the rarer class.

    No end lies nearer to 0 or 1 than that of a single misordered pair, since the resamples of a perfect
    ranking all agree.
    """
    if patients < FEWEST_IN_CLASS or math.isnan(error):
        return NO_INTERVAL
    surest = float(special.expit(math.log(patients**2 - 1) - _reach(1, patients, patients - 1)))
    low, high = value, value
    if 1e-12 < value < 1 - 1e-12:
        low, high = _around(value, _reach(error, patients, patients - 1), "logit")
    return min(low, surest), max(high, 1 - surest)


def limit_interval(bias: float, deviation: float, patients: float, side: int) -> Interval:
    """The exact interval of the upper (`side` 1) or lower (-1) limit of agreement (Carkeet 2015)."""
    if patients < FEWEST_PATIENTS or not deviation > 0:
        return NO_INTERVAL
    root = math.sqrt(patients)
    low, high = bias + deviation / root * stats.nct.ppf([0.025, 0.975], patients - 1, side * NORMAL_95 * root)
    return float(low), float(high)


def _reach(error: float, patients: float, freedom: float) -> float:
    # The bootstrap's variance divides by n, and an unbiased one by n - 1.
    return float(special.stdtrit(freedom, 0.975)) * error * math.sqrt(patients / (patients - 1))


def _around(value: float, reach: float, scale: Scale) -> Interval:
    """`value` plus and minus `reach`, which the delta method carries onto the `scale`."""
    steps = np.array([-reach, reach])
    if scale == "logit":
        low, high = special.expit(special.logit(value) + steps / (value * (1 - value)))
    else:
        low, high = value * np.exp(steps / value) if scale == "log" else value + steps
    return float(low), float(high)
