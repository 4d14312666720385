"""From a case's predicted labels to the numbers in its row of predictions.csv."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from afpe_monai.analysis.overlap import count_labels
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.data.source_grid import Source
from afpe_monai.tasks import Segmentation


class Reading(NamedTuple):
    """A case's values by column, and what a reader must know of them.

    Attributes:
        write: Saves further files, given the path of the label map without its suffix.
    """

    values: dict[str, float]
    note: str = ""
    write: Callable[[Path], None] | None = None


class Seen(NamedTuple):
    """The first stack that the network got, and the share of the structures' voxels that it is sure of."""

    image: np.ndarray
    certainty: float = 1.0


class Readout:
    """The size of each structure; in a video, its mean over the frames."""

    needs_certainty = False

    def read(self, task: Segmentation, labels: np.ndarray, source: Source, seen: Seen) -> Reading:
        """`labels` are `(times, *source.shape)`."""
        return Reading(dict(zip(task.columns, measure_sizes(task, labels[0], source).tolist(), strict=True)))

    def summarize(self, task: Segmentation, stack: np.ndarray, source: Source) -> float:
        """In an evaluation, what `derive` needs of one predicted or true label map."""
        return np.nan

    def derive(self, cases: Predictions, summaries: np.ndarray) -> Mapping[str, Predictions]:
        """Further predictions to evaluate, from each case's predicted and true summary, `(cases, 2)`."""
        return {}


def measure_sizes(task: Segmentation, stack: np.ndarray, source: Source) -> np.ndarray:
    return (
        count_labels(stack, len(task.outputs))
        * source.voxel_size
        / (1 if source.is_volume else stack.shape[2])
    )
