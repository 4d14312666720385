"""One sentence on which of some methods is better, or that the data cannot tell."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import stats

from afpe_monai.analysis.bootstrap import Estimate
from afpe_monai.analysis.significance import ALPHA, holm
from afpe_monai.tasks.base import higher_is_better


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


def over_cases(first: Sequence[Estimate], second: Sequence[Estimate], units: int) -> Difference:
    """Each method's runs, bootstrapped alike. The variances over seeds and cases add, as for Welch."""
    means = [
        Estimate(
            float(np.mean([run.value for run in runs])), np.mean([run.replicates for run in runs], axis=0)
        )
        for runs in (first, second)
    ]
    gap = means[0] - means[1]
    parts = [(gap.std**2 * units / max(units - 1, 1), max(units - 1, 1))]
    for runs in (first, second):
        if len(runs) > 1:
            parts.append((float(np.var([run.value for run in runs], ddof=1)) / len(runs), len(runs) - 1))
    total = sum(variance for variance, _ in parts)
    freedom = total**2 / sum(variance**2 / own for variance, own in parts) if total else 1
    return Difference(gap.value, math.sqrt(total), freedom)


def judge_folds(scores: Mapping[str, Sequence[float]], metric: str) -> Verdict:
    """From each method's score in each fold. A fold counts only if all methods have a score there."""
    table = np.array(list(scores.values()), float)
    table[:, np.isnan(table).any(axis=0)] = np.nan
    rows, known = dict(zip(scores, table, strict=True)), ~np.isnan(table[0])
    means = {name: float(own[known].mean()) if known.any() else math.nan for name, own in rows.items()}
    return _judge(means, {(a, b): over_folds(rows[a], rows[b]) for a, b in combinations(rows, 2)}, metric)


def judge_runs(runs: Mapping[str, Sequence[Estimate]], units: int, metric: str) -> Verdict:
    """From each method's runs on one test split of `units` patients."""
    means = {name: float(np.mean([run.value for run in own])) for name, own in runs.items()}
    return _judge(
        means, {(a, b): over_cases(runs[a], runs[b], units) for a, b in combinations(runs, 2)}, metric
    )


def _judge(
    scores: Mapping[str, float], differences: Mapping[tuple[str, str], Difference], metric: str
) -> Verdict:
    """Holm's method allows for all pairs, since the best method was not named in advance."""
    sign = 1 if higher_is_better(metric) else -1
    ranked = sorted((name for name in scores if math.isfinite(scores[name])), key=lambda n: -sign * scores[n])
    corrected = dict(zip(differences, holm([each.p for each in differences.values()]), strict=True))
    leads = {}
    for other in ranked[1:]:
        pair, turn = (
            ((ranked[0], other), 1) if (ranked[0], other) in differences else ((other, ranked[0]), -1)
        )
        if math.isfinite(differences[pair].error):
            leads[other] = sign * turn * differences[pair].value, differences[pair].reach, corrected[pair]
    if not leads:
        return Verdict("This data cannot tell the rows apart: too few of their scores are defined.")

    def lead(other: str) -> str:
        value, reach, _ = leads[other]
        return f"by {value:.3g} in {metric} (95% interval {value - reach:.3g} to {value + reach:.3g})"

    best, runner_up = ranked[0], next(iter(leads))
    beaten = tuple(name for name, (value, _, p) in leads.items() if p < ALPHA and value > 0)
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
