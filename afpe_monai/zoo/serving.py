"""What the MONAI Label and MONAI Deploy apps share: predictions that carry their caveats with them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from afpe_monai.analysis.cautions import recorded_warnings
from afpe_monai.analysis.label_maps import membership
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.data.cases import Case
from afpe_monai.tasks import Segmentation, Task
from afpe_monai.workflow.inference import warnings_of
from afpe_monai.workflow.predictor import Predictor

RESEARCH_ONLY = "For research only. Not for diagnosis or treatment."


def predict_with_warnings(
    predictor: Predictor, cases: Sequence[Case], segmentations: Path | None = None
) -> tuple[Predictions, list[str]]:
    """Predict, and return what `afpe-monai predict` would warn of. An app's users never see its log."""
    with recorded_warnings(own_thread=True) as warnings:
        predictions = predictor.predict(cases, segmentations)
    return predictions, list(dict.fromkeys([*warnings_of(predictions), *warnings]))


def segment_numbers(task: Task) -> np.ndarray:
    """A look-up table from the values of a label map to 1..N, in the order of the task's classes."""
    values = [0, *task.options["values"]]
    numbers = np.zeros(max(values) + 1, np.min_scalar_type(len(values)))
    numbers[values] = range(len(values))
    return numbers


def as_segments(planes: np.ndarray, task: Task) -> np.ndarray:
    """Planes of `segment_numbers` for a DICOM SEG. Overlapping structures get a mask each, on a last axis."""
    if isinstance(task, Segmentation) and task.regions:
        return membership(task.regions).astype(np.uint8)[planes]
    return planes
