"""Deciding once, from the training data, how a model scales its volumes."""

import logging
import random
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.dataset import Preprocessor
from afpe_monai.data.transforms.loading import LoadScand
from afpe_monai.data.transforms.scaling import MEANINGS, channels_of
from afpe_monai.data.values import RANGES, Values
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)

SAMPLED_SCANS = 16


class _Evidence(NamedTuple):
    case: str
    guess: str
    is_stretched: bool


def choose_intensity(intensity: str | Sequence[str], cohort: Cohort) -> str | Sequence[str]:
    """`intensity` as stated, with `auto` replaced by what suits a sample of the training split."""
    stated: Sequence[Any] = intensity if isinstance(intensity, list | tuple) else [intensity]
    if "auto" not in stated:
        return intensity
    decision, reason = decide_intensity(cohort.splits["train"])
    logger.info("Intensity: %s, since %s.", decision, reason)
    decided = [decision] if isinstance(decision, str) else decision
    if len(stated) > 1:  # Another count of channels is reported when the cases are read.
        padded = decided + decided[-1:] * len(stated)
        decided = [found if given == "auto" else given for given, found in zip(stated, padded, strict=False)]
    return decided[0] if len(set(decided)) == 1 else decided


def decide_intensity(cases: Sequence[Case]) -> tuple[str | list[str], str]:
    """The scaling for all channels or for each, and the reason."""
    if all(isinstance(case.scan, np.ndarray) for case in cases):
        return "by_file", "the volumes are windowed to 8 bits already"
    examined = [evidence for case in some_scans(cases) if (evidence := _examine(case))]
    if not examined:
        return "by_file", "none of the sampled scans can be read"
    count = Counter(map(len, examined)).most_common(1)[0][0]
    channels = zip(*(evidence for evidence in examined if len(evidence) == count), strict=True)
    choices = [_choose(channel) for channel in channels]
    reason = "; ".join(
        f"{f'in channel {place} ' * (count > 1)}{why}" for place, (_, why, _) in enumerate(choices, start=1)
    )
    if any(is_mixed for *_, is_mixed in choices):
        logger.warning("Convert the scans to one kind, or state --intensity: %s.", reason)
    decided = [choice for choice, *_ in choices]
    return decided[0] if len(set(decided)) == 1 else decided, reason


def some_scans(cases: Sequence[Case]) -> list[Case]:
    scans = list(
        {
            (id(case.scan) if isinstance(case.scan, np.ndarray) else case.scan, case.channels): case
            for case in cases
        }.values()
    )
    return random.Random(0).sample(scans, min(len(scans), SAMPLED_SCANS))


def _examine(case: Case) -> list[_Evidence]:
    try:
        channels = channels_of(Preprocessor(LoadScand("volume"))(case)["image"])
    except InputError:
        return []  # It is reported when all cases are read.
    if all(values.extremes[0] == values.extremes[1] for values in channels):
        return []
    return [_Evidence(case.id, guess := values.guess(), _is_stretched(values, guess)) for values in channels]


def _is_stretched(values: Values, guess: str) -> bool:
    """Whether the scan just reaches white, as when it was scaled by its own values and not by a window."""
    if guess not in RANGES:
        return False
    (least, greatest), top = values.extremes, RANGES[guess][1]
    clipped = float(np.mean(values.sample >= greatest))
    return least <= 0.2 * top and greatest >= 0.98 * top and clipped < 0.02


def _choose(scans: Sequence[_Evidence]) -> tuple[str, str, bool]:
    """The choice for one channel, the reason, and whether the scans are of mixed kinds."""
    counts = Counter(scan.guess for scan in scans)
    if len(counts) > 1:
        example = {scan.guess: scan.case for scan in scans}
        kinds = ", ".join(
            f"{n} with {MEANINGS[kind]} (such as {example[kind]})" for kind, n in counts.items()
        )
        choice = "hu" if counts["hu"] > len(scans) / 2 else "percentile"
        return choice, f"the sampled training scans are of mixed kinds: {kinds}", True
    reason = f"the {len(scans)} sampled training scan(s) hold {MEANINGS[scans[0].guess]}"
    if np.mean([scan.is_stretched for scan in scans]) >= 0.75:
        # Nothing is lost by stretching them again, and the model then takes a scanner's own values too.
        return "percentile", f"{reason}, stretched to fill that range", False
    return scans[0].guess, reason, False
