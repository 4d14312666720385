"""From a predicted label map to its case's outcome: cleaned, and then measured or scored."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from afpe_monai.analysis.contours import Snapshot
from afpe_monai.analysis.overlap import compare_labels, keep_largest_pieces
from afpe_monai.data.batches import collate
from afpe_monai.data.dataset import CachedCases
from afpe_monai.data.source_grid import Source
from afpe_monai.errors import unknown_name
from afpe_monai.networks.base import Network
from afpe_monai.tasks import Segmentation
from afpe_monai.tasks.segmentation import UNLABELLED
from afpe_monai.workflow.outcomes import Outcome, Segmented
from afpe_monai.workflow.readout import Readout, measure_sizes

# A smaller gain in validation Dice is not worth the risk of dropping a true second component.
LEAST_GAIN = 0.0005
SURE = 0.9


class Tally:
    """Stands for a network in an inferer, and counts voxels over all the windows that it is given.

    Attributes:
        certainty: The foreground voxels with a probability over `SURE`, and all of them.
        votes: For an ensemble, each structure's voxels by all members, and by any.
    """

    def __init__(self, network: Network, counts_certainty: bool) -> None:
        self.network, self.counts_certainty = network, counts_certainty
        self.certainty, self.votes = np.zeros(2), np.zeros((2, 1))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.network, name)

    def __call__(self, image: Tensor, **geometry: Tensor) -> Tensor:
        logits, _, members = self.network.predict(image, **geometry)
        if self.counts_certainty:
            probability, labels = logits.softmax(dim=1).max(dim=1)
            self.certainty += [int((probability[labels > 0] > SURE).sum()), int(labels.count_nonzero())]
        if members is not None:
            labels = members.max(dim=1).indices.flatten(0, -2).T
            by_any = torch.zeros(logits.shape[1], labels.shape[1], dtype=torch.uint8, device=labels.device)
            by_all = labels[0][(labels == labels[0]).all(dim=0)].bincount(minlength=len(by_any))
            self.votes = (
                self.votes
                + torch.stack([by_all, by_any.scatter_(0, labels, 1).sum(dim=1)])[:, 1:].cpu().numpy()
            )
        return logits

    @property
    def disagreement(self) -> np.ndarray | None:
        """Of the voxels that any member gives a structure, the share that not all of them do."""
        by_all, by_any = self.votes
        return (by_any - by_all) / by_any.clip(1e-9) if hasattr(self.network, "members") else None


def class_indices(task: Segmentation, structures: bool | Sequence[str]) -> list[int]:
    """Of all structures, of none, or of those named."""
    names = (
        task.outputs * structures if isinstance(structures, bool) else [str(n).strip() for n in structures]
    )
    for name in set(names) - set(task.outputs):
        raise unknown_name("structure", name, task.outputs)
    return [task.channels.index(name) for name in names]


def keep_largest(stack: np.ndarray, source: Source, classes: Sequence[int]) -> np.ndarray:
    """Only the largest connected component of these classes: in a volume, or in each frame."""
    if not classes:
        return stack
    if source.is_volume:
        return keep_largest_pieces(stack, classes)
    return np.stack([keep_largest_pieces(frame, classes) for frame in np.moveaxis(stack, -1, 0)], axis=-1)


def scored(
    outcome: Outcome, task: Segmentation, stack: np.ndarray, source: Source, tolerance: float | None
) -> Outcome:
    """`outcome` with the sizes and the scores of `stack`. Without a `tolerance`, no distance is measured."""
    true = source.read_reference()
    known = np.where(true == UNLABELLED, 0, stack)
    pair = (stack, true) if source.is_volume else (stack[..., 0], true[..., 0])
    return replace(
        outcome,
        true=measure_sizes(task, true, source),
        values=dict(zip(task.columns, measure_sizes(task, known, source).tolist(), strict=True)),
        scores=compare_labels(*pair, len(task.outputs), source.spacing[: pair[0].ndim], tolerance),
    )


def for_report(
    outcome: Outcome, task: Segmentation, found: Segmented, readout: Readout, tolerance: float
) -> Outcome:
    """`outcome` with all its scores, a slice to show, and what `readout` derives further scores from."""
    stack, source, true = found.labels[0], found.source, found.source.read_reference()
    predicted, known = (readout.summarize(task, each, source) for each in (stack, true))
    snapshot = Snapshot.of(found.image, stack, true, source.spacing)
    snapshot = snapshot.transposed() if source.is_volume else snapshot
    return scored(
        replace(outcome, summaries=(predicted, known), snapshot=snapshot), task, stack, source, tolerance
    )


def single_component_structures(task: Segmentation, *datasets: CachedCases) -> list[str]:
    """The structures that no label map of these data sets has in several connected components."""
    classes = set(range(1, len(task.channels)))
    for source in (
        Source(**collate([each[row]])["source"][0]) for each in datasets for row in range(len(each))
    ):
        true = source.read_reference()
        classes -= set(np.unique(true[keep_largest(true, source, sorted(classes)) != true]).tolist())
    return [task.channels[index] for index in sorted(classes)]


def choose_components(task: Segmentation, outcomes: Sequence[Outcome]) -> tuple[list[str], list[Outcome]]:
    """The structures whose Dice gains from keeping their largest component, and the outcomes with that."""
    pairs = [(each, each.cleaned or each) for each in outcomes]
    gains = np.array([cleaned.scores["dice"] - raw.scores["dice"] for raw, cleaned in pairs])
    helps = np.nansum(gains, axis=0) > LEAST_GAIN * np.isfinite(gains).sum(axis=0)
    chosen = []
    for raw, cleaned in pairs:
        sizes = np.where(helps, [*cleaned.values.values()], [*raw.values.values()]).tolist()
        scores = {name: np.where(helps, cleaned.scores[name], own) for name, own in raw.scores.items()}
        chosen.append(replace(raw, values=dict(zip(task.columns, sizes, strict=True)), scores=scores))
    return list(compress(task.outputs, helps)), chosen
