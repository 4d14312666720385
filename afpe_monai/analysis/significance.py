"""Whether the differences between runs on the same cases are more than chance."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import stats

from afpe_monai.analysis.bootstrap import Estimate
from afpe_monai.analysis.intervals import FEWEST_IN_CLASS, degrees_of_freedom

ALPHA = 0.05
TESTS = {
    "paired": "Paired bootstrap: each difference is measured against its own spread over the resamples.",
    "paper": (
        "The paper's t-test, for reproduction only. It counts resamples as if they were new data, "
        "so enough resamples make any difference significant."
    ),
}


class Difference(NamedTuple):
    """One method's score minus another's, with its standard error and that error's degrees of freedom."""

    value: float
    error: float
    freedom: float

    @property
    def p(self) -> float:
        if self.error == 0:
            return float(self.value == 0)
        return float(2 * stats.t.sf(abs(self.value) / self.error, self.freedom))

    @property
    def reach(self) -> float:
        return float(stats.t.isf(ALPHA / 2, self.freedom) * self.error)

    @property
    def ci95(self) -> tuple[float, float]:
        reach = self.reach or math.nan  # No spread in these cases is no proof of none in others.
        return self.value - reach, self.value + reach


def over_folds(first: np.ndarray, second: np.ndarray) -> Difference:
    """Nadeau and Bengio's corrected t-test, since the folds' training sets overlap."""
    gaps = np.subtract(first, second)
    known = gaps[~np.isnan(gaps)]
    if len(known) < 2:
        return Difference(math.nan, math.nan, 1)
    variance = known.var(ddof=1) * (1 / len(known) + 1 / (len(gaps) - 1))
    return Difference(float(known.mean()), math.sqrt(variance), len(known) - 1)


def over_cases(first: Sequence[Estimate], second: Sequence[Estimate], units: int, metric: str) -> Difference:
    """Each method's runs, bootstrapped alike. The variances over seeds and cases add, as for Welch."""
    means = [
        Estimate(
            float(np.mean([run.value for run in runs])), np.mean([run.replicates for run in runs], axis=0)
        )
        for runs in (first, second)
    ]
    gap = means[0] - means[1]
    if units < FEWEST_IN_CLASS:
        return Difference(gap.value, math.nan, 1)
    # Runs that agree on every case here may yet differ: Agresti and Min (2005) add half a case each way.
    unseen = (metric == "accuracy") / units**2
    parts = [(gap.std**2 * units / (units - 1) + unseen, degrees_of_freedom(units))]
    for runs in (first, second):
        if len(runs) > 1:
            parts.append((float(np.var([run.value for run in runs], ddof=1)) / len(runs), len(runs) - 1))
    total = sum(variance for variance, _ in parts)
    freedom = total**2 / sum(variance**2 / own for variance, own in parts) if total else 1
    return Difference(gap.value, math.sqrt(total), freedom)


@dataclass(frozen=True)
class Pair:
    """Run `a` minus run `b`. `p` is `p_raw` corrected for the number of pairs."""

    a: str
    b: str
    difference: Difference
    p_raw: float
    p: float

    @property
    def significant(self) -> bool:
        return self.p < ALPHA


Differences = dict[tuple[str, str], Difference]


def by_folds(scores: Mapping[str, Sequence[float]]) -> tuple[dict[str, float], Differences]:
    """Each method's mean over the folds in which all have a score, and the difference of each pair."""
    table = np.array(list(scores.values()), float)
    table[:, np.isnan(table).any(axis=0)] = np.nan
    rows, known = dict(zip(scores, table, strict=True)), ~np.isnan(table[0])
    means = {name: float(own[known].mean()) if known.any() else math.nan for name, own in rows.items()}
    return means, {(a, b): over_folds(rows[a], rows[b]) for a, b in combinations(rows, 2)}


def by_cases(
    runs: Mapping[str, Sequence[Estimate]], units: int, metric: str
) -> tuple[dict[str, float], Differences]:
    """Each method's mean over its runs on `units` patients, and the difference of each pair."""
    means = {name: float(np.mean([run.value for run in own])) for name, own in runs.items()}
    return means, {(a, b): over_cases(runs[a], runs[b], units, metric) for a, b in combinations(runs, 2)}


def compare_pairs(differences: Differences, as_in_paper: Mapping[str, Estimate] | None = None) -> list[Pair]:
    """Test every pair. Given the runs' resamples `as_in_paper`, p is that of the paper's test."""
    raw = [
        _paper_p(as_in_paper[a] - as_in_paper[b]) if as_in_paper else difference.p
        for (a, b), difference in differences.items()
    ]
    return [
        Pair(a, b, difference, p_raw, p)
        for ((a, b), difference), p_raw, p in zip(differences.items(), raw, holm(raw), strict=True)
    ]


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down correction, which bounds the chance of even one false finding. NaN stays NaN."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1).tolist()


def _paper_p(gap: Estimate) -> float:
    count = len(gap.defined)
    return Difference(gap.mean, gap.std / math.sqrt(count or 1), count - 1).p
