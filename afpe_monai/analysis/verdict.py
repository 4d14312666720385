"""One sentence on which of some methods is better, or that the data cannot tell."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from afpe_monai.analysis.bootstrap import Estimate
from afpe_monai.analysis.significance import ALPHA, Difference, by_cases, by_folds, holm
from afpe_monai.tasks.base import higher_is_better


class Verdict(NamedTuple):
    """`beaten` are the methods that `best` is shown to be better than."""

    sentence: str
    best: str | None = None
    beaten: tuple[str, ...] = ()


def judge_folds(scores: Mapping[str, Sequence[float]], metric: str) -> Verdict:
    """From each method's score in each fold. A fold counts only if all methods have a score there."""
    return judge(*by_folds(scores), metric)


def judge_runs(runs: Mapping[str, Sequence[Estimate]], units: int, metric: str) -> Verdict:
    """From each method's runs on one test split of `units` patients."""
    return judge(*by_cases(runs, units, metric), metric)


def judge(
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
        return Verdict(
            "This data cannot tell the rows apart: they have too few patients, "
            "or too few of their scores are defined."
        )

    def lead(other: str) -> str:
        value, reach, _ = leads[other]
        interval = f" (95% interval {value - reach:.3g} to {value + reach:.3g})" if reach else ""
        return f"by {value:.3g} in {metric}{interval}"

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
