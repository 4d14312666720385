"""Whether the differences between runs on the same cases are more than chance."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import stats

from afpe_monai.analysis.bootstrap import Estimate

ALPHA = 0.05
TESTS = {
    "paired": "Paired bootstrap: each difference is measured against its own spread over the resamples.",
    "paper": (
        "The paper's t-test, for reproduction only. It counts resamples as if they were new data, "
        "so enough resamples make any difference significant."
    ),
}


@dataclass(frozen=True)
class Pair:
    """Run `a` minus run `b`. `p` is `p_raw` corrected for the number of pairs."""

    a: str
    b: str
    difference: Estimate
    p_raw: float
    p: float

    @property
    def significant(self) -> bool:
        return self.p < ALPHA


def compare_pairs(runs: Mapping[str, Estimate], units: int, test: str = "paired") -> list[Pair]:
    """Test every pair of `runs`, all bootstrapped with one seed over the same `units` groups or cases."""
    differences = {(a, b): runs[a] - runs[b] for a, b in combinations(runs, 2)}
    raw = [_p_value(difference, units, test) for difference in differences.values()]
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


def _p_value(difference: Estimate, units: int, test: str) -> float:
    # Counting the resamples beyond zero instead would put a floor of 2 / resamples under p,
    # and with many pairs no difference could then survive the correction.
    if math.isnan(difference.std):
        return math.nan
    if test == "paper":
        count = len(difference.defined)
        effect, error = difference.mean, difference.std / math.sqrt(count)
    else:
        count = units
        effect, error = difference.value, difference.std * math.sqrt(count / (count - 1))
    if error == 0:
        return float(effect == 0)
    return float(2 * stats.t.sf(abs(effect) / error, count - 1))
