"""What a network gave for one case, and gathering that into `Predictions`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from afpe_monai.analysis.plots import Snapshot
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.bundle.folder import Description
from afpe_monai.bundle.ood import CaseStatistics
from afpe_monai.data.geometry import Source
from afpe_monai.tasks import Regression, Task

Limits = Mapping[str, Sequence[float | None]]


@dataclass
class Segmented:
    """A case's predicted class indices `(times, *source.shape)`, and the first stack that the network got.

    Attributes:
        write: Saves what a `Readout` found, given the label map's path without its suffix.
    """

    labels: np.ndarray
    source: Source
    image: np.ndarray
    write: Callable[[Path], None] | None = None


@dataclass
class Outcome:
    """One case. With neither `logits` nor `values` it got no number, and `facts["note"]` says why.

    Attributes:
        true: Its target, if it is being scored.
        logits: The raw outputs `(samples, outputs)`, as for each clip of a video.
        values: In their place, what was measured on a label map, by column.
        facts: Further cells of its row in predictions.csv.
        segmented: Until the `Evaluator` has scored and written it.
        scores: Each segmentation metric, by structure.
        cleaned: The same outcome with only the largest connected component of each structure.
        summaries: What a `Readout` keeps of the predicted and the true label map.
    """

    id: str
    patient: str | None
    true: np.ndarray | None = None
    logits: np.ndarray | None = None
    values: dict[str, float] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    statistics: CaseStatistics | None = None
    segmented: Segmented | None = None
    label_map: np.ndarray | None = None
    probabilities: np.ndarray | None = None
    scores: dict[str, np.ndarray] = field(default_factory=dict)
    cleaned: "Outcome | None" = None
    summaries: tuple[float, float] = (np.nan, np.nan)
    snapshot: Snapshot | None = None
    worst_slices: dict[int, Snapshot] = field(default_factory=dict)


def decode(
    task: Task, logits: np.ndarray, temperature: float = 1.0, limits: Limits | None = None
) -> np.ndarray:
    """Probabilities, or a regression's values within the `limits` of each output, in float64."""
    output = torch.from_numpy(logits).double()
    output = task.activate(output / temperature if task.gives_probabilities else output)
    for index, name in enumerate(task.outputs):
        if limits and name in limits:
            output[..., index] = output[..., index].clamp(*limits[name])
    return output.numpy()


def gather_outcomes(
    model: Description,
    task: Task,
    outcomes: Sequence[Outcome],
    temperature: float = 1.0,
    limits: Limits | None = None,
) -> Predictions:
    """A row for each outcome: the mean over its samples, or what was measured."""
    is_scored = any(each.true is not None for each in outcomes)
    if task.is_dense:
        columns = tuple(dict.fromkeys(name for each in outcomes for name in each.values)) or task.columns
        task = task if is_scored else Regression(columns)  # A readout may give other columns.
        predicted = np.array([[each.values.get(name, np.nan) for name in columns] for each in outcomes])
    else:
        missing = np.full((1, len(task.outputs)), np.nan, np.float32)
        logits = [missing if each.logits is None else each.logits for each in outcomes]
        counts = np.array(list(map(len, logits)), int)
        samples = decode(task, np.concatenate([missing[:0], *logits]), temperature, limits)
        predicted = np.add.reduceat(samples, counts.cumsum() - counts) / counts[:, None]
    unknown = np.full(len(task.outputs), np.nan)
    facts, measures = (
        dict.fromkeys(n for each in outcomes for n in getattr(each, of)) for of in ("facts", "scores")
    )
    features = [each.statistics and each.statistics.features for each in outcomes]
    return Predictions(
        task,
        [each.id for each in outcomes],
        predicted.reshape(len(outcomes), len(task.outputs)).astype(np.float32),
        np.array([unknown if each.true is None else each.true for each in outcomes]) if is_scored else None,
        [each.patient or "" for each in outcomes] if any(each.patient for each in outcomes) else None,
        model.synthetic,
        model.unlearned,
        {name: [each.facts.get(name, "") for each in outcomes] for name in facts},
        measures={name: np.array([each.scores.get(name, unknown) for each in outcomes]) for name in measures},
        label_maps=[each.label_map for each in outcomes]
        if any(e.label_map is not None for e in outcomes)
        else None,
        probabilities=[each.probabilities for each in outcomes]
        if any(each.probabilities is not None for each in outcomes)
        else None,
        features=features if any(each is not None for each in features) else None,
    )
