"""Whether the differences between methods are more than chance, and one sentence on which is better."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import stats

from afpe_monai.analysis.bootstrap import FEWEST_IN_CLASS, Estimate, degrees_of_freedom
from afpe_monai.tasks.base import higher_is_better

ALPHA = 0.05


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
    def ci95(self) -> tuple[float, float]:
        # No spread in these cases is no proof of none in others.
        reach = float(stats.t.isf(ALPHA / 2, self.freedom) * self.error) or math.nan
        return self.value - reach, self.value + reach


Differences = dict[tuple[str, str], Difference]


class Verdict(NamedTuple):
    """`beaten` are the methods that `best` is shown to be better than."""

    sentence: str
    best: str | None = None
    beaten: tuple[str, ...] = ()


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
    values = [np.array([run.value for run in runs]) for runs in (first, second)]
    ours, theirs = (np.mean([run.replicates for run in runs], axis=0) for runs in (first, second))
    gap = Estimate(float(values[0].mean() - values[1].mean()), ours - theirs)
    if units < FEWEST_IN_CLASS:
        return Difference(gap.value, math.nan, 1)
    # Runs that agree on every case here may yet differ: Agresti and Min (2005) add half a case each way.
    unseen = (metric == "accuracy") / units**2
    parts = [(gap.std**2 * units / (units - 1) + unseen, degrees_of_freedom(units))]
    parts += [(float(own.var(ddof=1)) / len(own), len(own) - 1) for own in values if len(own) > 1]
    total = sum(variance for variance, _ in parts)
    freedom = total**2 / sum(variance**2 / own for variance, own in parts) if total else 1
    return Difference(gap.value, math.sqrt(total), freedom)


def over_resamples(first: Estimate, second: Estimate) -> Difference:
    """The paper's t-test, which counts resamples as if they were new data."""
    gap = Estimate(first.value - second.value, first.replicates - second.replicates)
    return Difference(gap.mean, gap.std / math.sqrt(len(gap.defined) or 1), len(gap.defined) - 1)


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


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down correction, which bounds the chance of even one false finding. NaN stays NaN."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1).tolist()


def judge_folds(scores: Mapping[str, Sequence[float]], metric: str) -> Verdict:
    """From each method's score in each fold. A fold counts only if all methods have a score there."""
    return judge(*by_folds(scores), metric)


def judge_runs(runs: Mapping[str, Sequence[Estimate]], units: int, metric: str) -> Verdict:
    """From each method's runs on one test split of `units` patients."""
    return judge(*by_cases(runs, units, metric), metric)


def judge(scores: Mapping[str, float], differences: Differences, metric: str) -> Verdict:
    """Holm's method allows for all pairs, since the best method was not named in advance."""
    sign = 1 if higher_is_better(metric) else -1
    ranked = sorted((name for name in scores if math.isfinite(scores[name])), key=lambda n: -sign * scores[n])
    tested = zip(differences.items(), holm([each.p for each in differences.values()]), strict=True)
    gaps = {frozenset(pair): (each._replace(value=abs(each.value)), p) for (pair, each), p in tested}
    leads = {other: gaps[frozenset((ranked[0], other))] for other in ranked[1:]}
    leads = {other: (gap, p) for other, (gap, p) in leads.items() if math.isfinite(gap.error)}
    if not leads:
        return Verdict(
            "This data cannot tell the rows apart: they have too few patients, "
            "or too few of their scores are defined."
        )

    def lead(other: str) -> str:
        gap, _ = leads[other]
        interval = " (95% interval {:.3g} to {:.3g})".format(*gap.ci95) if gap.error else ""
        return f"by {gap.value:.3g} in {metric}{interval}"

    best, runner_up = ranked[0], next(iter(leads))
    beaten = tuple(name for name, (_, p) in leads.items() if p < ALPHA)
    if len(beaten) == len(scores) - 1:
        whom = runner_up if len(scores) == 2 else f"every other row, and than the next, {runner_up},"
        return Verdict(f"{best} is better than {whom} {lead(runner_up)}.", best, beaten)
    if beaten:
        tied = _listed([name for name in scores if name != best and name not in beaten], "or")
        others = f" and than {_listed(beaten[1:], 'and')}," * (len(beaten) > 1)
        claim = f"{best} is better than {beaten[0]} {lead(beaten[0])},{others}"
        return Verdict(f"{claim} but this data cannot tell it from {tied}.", best, beaten)
    whom = f"{best} and {runner_up}" if len(scores) == 2 else f"the {len(scores)} rows"
    allowance = f", which may be chance among {len(differences)} pairs" * (len(scores) > 2)
    return Verdict(
        f"This data cannot tell {whom} apart: {best} leads {runner_up} {lead(runner_up)}{allowance}.", best
    )


def _listed(names: Sequence[str], conjunction: str) -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
