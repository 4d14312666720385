"""What a reader must know before trusting some scores, and a run's warnings without patients' names."""

import logging
import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress
from pathlib import Path, PureWindowsPath

import numpy as np

from afpe_monai.analysis.bootstrap import FEWEST_PATIENTS, Estimate, count_patients
from afpe_monai.analysis.predictions import Predictions, score
from afpe_monai.data.cases import Case
from afpe_monai.tasks import Multiclass
from afpe_monai.tasks.base import higher_is_better

MOST_REASONS = 3
NEARLY_ALL = 0.95
LEAST_SPREAD = 0.05  # of that of the true values
SYNTHETIC_WARNING = "SYNTHETIC: this rests on generated phantoms, and says nothing about real patients."
MOST_CAVEATS = 10


def list_cautions(predictions: Predictions) -> list[str]:
    cautions = []
    if reasons := withheld_reasons(predictions):
        listed = [f"{reason.rstrip('.')} ({count:,})" for reason, count in reasons.most_common(MOST_REASONS)]
        others = "; and other reasons, which the column note gives" * (len(reasons) > MOST_REASONS)
        cautions.append(
            f"{reasons.total():,} of {len(predictions.ids):,} cases got no number, and are left out of the "
            f"scores: {'; '.join(listed)}{others}."
        )
    if unfamiliar := sum(map(bool, predictions.answered().unfamiliar or ())):
        cautions.append(f"{unfamiliar:,} of the cases are unfamiliar to the model. The scores include them.")
    if predictions.withheld.all():
        return cautions
    predictions = predictions.answered()
    if broken := int((~np.isfinite(predictions.predicted)).any(axis=1).sum()):
        cautions.append(f"No scores: the prediction is NaN or infinite for {broken:,} of the cases.")
    if unknown := int(np.isnan(predictions.truth).sum()):
        cautions.append(f"Unknown labels, left out of the scores: {unknown:,}.")
    if predictions.unlearned:
        cautions.append(unlearned_warning(predictions.unlearned))
    if names := [name for name in left_out(predictions) if name not in predictions.unlearned]:
        cautions.append(f"Left out of the mean ({predictions.task.unscorable}): {', '.join(names)}.")
    if (units := count_patients(predictions)) < FEWEST_PATIENTS:
        noun = "patients" if predictions.groups else "cases"
        cautions.append(f"Too few {noun} ({units}): most intervals take {FEWEST_PATIENTS}.")
    return cautions


def withheld_reasons(predictions: Predictions) -> Counter[str]:
    """How many cases were given no number, by reason."""
    notes = compress(zip(predictions.ids, predictions.notes, strict=True), predictions.withheld)
    return Counter(anonymize(note, {case: "the scan"}) for case, note in notes)


def case_numbers(predictions: Predictions) -> dict[str, str]:
    """What a report calls each id and each patient. Cases count from 1, in the order of predictions.csv."""
    numbered = [f"case {row + 1}" for row in range(len(predictions.ids))]
    patients = {
        group: f"the patient of {name}"
        for group, name in zip(predictions.groups or (), numbered, strict=False)
    }
    return patients | dict(zip(predictions.ids, numbered, strict=True))


def anonymize(text: str, stand_ins: Mapping[str, str]) -> str:
    """`text` with a stand-in for each id, also within a path or by its file's name, and no other full path.

    An id of up to three digits names nobody, and could not be told from a count.
    """
    names = {PureWindowsPath(name).name: stand_in for name, stand_in in stand_ins.items() if "." in name}
    names |= stand_ins
    found = [name for name in names if name in text and not re.fullmatch(r"\d{0,3}", name)]
    if found:
        ids = "|".join(map(re.escape, sorted(found, key=len, reverse=True)))
        pattern = rf"(?<![\w.])(?:[^\s(]*?[/\\])??({ids})(?:[/\\]\S*\w)?(?!\w|\.\d)"
        text = re.sub(pattern, lambda match: names[match[1]], text)
    return re.sub(r"(?<![\w.])(?:[A-Z]:\\|/)[^\s/\\]+[/\\]\S*\w", "a file", text)


def unlearned_warning(outputs: Sequence[str]) -> str:
    return (
        f"Not learned, since the training labels were all alike or unknown: {', '.join(outputs)}. "
        "These get no score, and their predictions mean nothing."
    )


def left_out(predictions: Predictions) -> list[str]:
    return list(compress(predictions.task.outputs, ~predictions.scorable))


def doubt_the_model(predictions: Predictions, estimates: Mapping[str, Estimate], metric: str) -> list[str]:
    """Signs that the model has learned nothing."""
    if not predictions.has_scores:
        return []
    doubts = ["The model gives nearly every case the same answer."] * _has_one_answer(predictions)
    trivial, own = _trivial_scores(predictions)[metric], estimates[metric]
    sign = 1 if higher_is_better(metric) else -1
    if np.nanmin(sign * np.array([own.value, *own.ci95, sign * np.inf])) <= sign * trivial < np.inf:
        how = "does not beat" if sign * own.value <= sign * trivial else "is not shown to beat"
        doubts.append(
            f"The model {how} the trivial predictor, which gives every case the mean label: its {metric} is "
            f"{own.value:.3g}, against {trivial:.3g}."
        )
    return doubts


def _has_one_answer(predictions: Predictions) -> bool:
    scorable = predictions.scorable
    ours, true = predictions.predicted[:, scorable], predictions.truth[:, scorable]
    if isinstance(predictions.task, Multiclass):
        commonest = np.bincount(predictions.predicted.argmax(axis=1)).max() / len(ours)
        return bool(commonest >= NEARLY_ALL)
    low, high = np.percentile(ours, [50 - 50 * NEARLY_ALL, 50 + 50 * NEARLY_ALL], axis=0)
    return bool((high - low < LEAST_SPREAD * np.nanstd(true, axis=0)).all())


def _trivial_scores(predictions: Predictions) -> dict[str, float]:
    """A segmentation's trivial predictor finds nothing."""
    true = predictions.truth
    mean = np.nansum(true, axis=0) / np.maximum((~np.isnan(true)).sum(axis=0), 1)
    nothing = {name: np.where(true > 0, 0, np.nan) for name in predictions.measures if "dice" in name}
    return score(replace(predictions, predicted=np.tile(mean, (len(true), 1)), measures=nothing))


class _Recorder(logging.Handler):
    def __init__(self, thread: int | None) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []
        self.thread = thread

    def emit(self, record: logging.LogRecord) -> None:
        if self.thread in (None, record.thread):
            self.messages.append(record.getMessage())


@contextmanager
def recorded_warnings(own_thread: bool = False) -> Iterator[list[str]]:
    """Yield a list that gets the package's warnings. With `own_thread`, only those of this server request."""
    logger = logging.getLogger("afpe_monai")
    recorder = _Recorder(threading.get_ident() if own_thread else None)
    if not logger.isEnabledFor(logging.WARNING):  # A quiet log must not make for a quiet report.
        logger.setLevel(logging.WARNING)
    # Python prints a warning by itself only while no handler is there for it.
    handlers = [recorder] if logger.hasHandlers() else [recorder, logging.lastResort or recorder]
    for handler in handlers:
        logger.addHandler(handler)
    try:
        yield recorder.messages
    finally:
        for handler in handlers:
            logger.removeHandler(handler)


def anonymous(messages: Iterable[str], cases: Iterable[Case]) -> list[str]:
    """Warnings about cases, without their ids and paths, and each once with its count."""
    names = {str(name): "a scan" for case in cases for name in (case.id, case.patient, *_paths(case)) if name}
    counts = Counter(
        anonymize(text, {n: own for n, own in names.items() if n in text}) for text in dict.fromkeys(messages)
    )
    shown = [
        text[:1].upper() + text[1:] + f" ({count:,} times)" * (count > 1)
        for text, count in counts.most_common(MOST_CAVEATS)
    ]
    more = len(counts) - len(shown)
    return shown + [f"The scans drew {more:,} other warnings, which the log has."] * bool(more)


def _paths(case: Case) -> list[Path]:
    sources = case.scan, case.mask, case.segmentation, *case.channels
    return [each for each in sources if isinstance(each, Path)]
