"""95% confidence intervals that keep their level on few patients. Where none would, both ends are NaN."""

import math
from typing import Literal

import numpy as np
from scipy import special, stats

Interval = tuple[float, float]
Scale = Literal["linear", "log", "logit"]

NO_INTERVAL: Interval = (math.nan, math.nan)
NORMAL_95 = float(special.ndtri(0.975))
FEWEST_PATIENTS = 10
FEWEST_IN_CLASS = 5
FEWEST_IN_SHARE = 3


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
