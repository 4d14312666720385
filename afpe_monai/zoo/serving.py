"""What the MONAI Label and MONAI Deploy apps share: predictions that carry their caveats with them."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from afpe_monai.analysis.cautions import unlearned_warning
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.data.cases import Case
from afpe_monai.tasks import Task
from afpe_monai.workflow.results import SYNTHETIC_WARNING, unfamiliar_warnings
from afpe_monai.zoo.predictor import Predictor

RESEARCH_ONLY = "For research only. Not for diagnosis or treatment."


def predict_with_warnings(
    predictor: Predictor, cases: Sequence[Case], segmentations: Path | None = None
) -> tuple[Predictions, list[str]]:
    """Predict, and return what `afpe-monai predict` would warn of. An app's users never see its log."""
    with _collected_warnings() as warnings:
        predictions = predictor.predict(cases, segmentations)
    warnings += [unlearned_warning(predictions.unlearned)] if predictions.unlearned else []
    warnings += unfamiliar_warnings(predictions)
    return predictions, [SYNTHETIC_WARNING] * predictions.synthetic + list(dict.fromkeys(warnings))


def segment_numbers(task: Task) -> np.ndarray:
    """A look-up table from the values of a label map to 1..N, in the order of the task's structures."""
    values = [0, *task.options["values"]]
    numbers = np.zeros(max(values) + 1, np.min_scalar_type(len(values)))
    numbers[values] = range(len(values))
    return numbers


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []
        self._thread = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if threading.get_ident() == self._thread:
            self.messages.append(record.getMessage())


@contextmanager
def _collected_warnings() -> Iterator[list[str]]:
    logger, collector = logging.getLogger("afpe_monai"), _Collector()
    if not logger.isEnabledFor(logging.WARNING):  # A quiet log must not make for a quiet answer.
        logger.setLevel(logging.WARNING)
    logger.addHandler(collector)
    try:
        yield collector.messages
    finally:
        logger.removeHandler(collector)
