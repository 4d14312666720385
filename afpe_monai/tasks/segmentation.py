"""A label for every voxel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from afpe_monai.tasks.base import Direction, Scorer, Task, mean_scorer

# Inside the workflow a label map holds 0 for background, each structure's class index from 1, and this.
UNLABELLED = 255
MAX_STRUCTURES = UNLABELLED - 1
BACKGROUND = "background"
UNITS = ("ml", "mm2", "px")
CASE_METRICS = ("dice", "surfacedice", "hd95")
LESION_COUNTS = ("found", "missed", "false")
_CERTAIN = 30.0  # A logit that leaves the others no probability in float32.


@dataclass(frozen=True)
class Segmentation(Task):
    """Structures in a label map. A case's target and prediction are the size of each.

    Attributes:
        values: Each structure's value in the files.
        unlabelled: The value of voxels that nobody labelled, which count neither in the loss nor in a score.
        unit: Of the sizes: "ml" for volumes, and "mm2" or "px" for images.
        aliases: Further values, each with the one of `values` that it stands for.
    """

    values: tuple[int, ...] = ()
    unlabelled: int | None = None
    unit: str = "ml"
    aliases: tuple[tuple[int, int], ...] = ()

    kind = "segmentation"
    metrics: ClassVar[Mapping[str, Direction]] = {
        "dice": "higher",
        "surfacedice": "higher",
        "hd95": "lower",
        "mae": "lower",
    }
    figures = ("structures", "scatter")
    unscorable = "no case has it"
    is_dense = True

    @classmethod
    def restore(cls, channels: Sequence[str], options: Mapping[str, Any]) -> Self:
        aliases = tuple((alias, value) for alias, value in options.get("aliases", ()))
        return cls(
            tuple(channels[1:]), tuple(options["values"]), options["unlabelled"], options["unit"], aliases
        )

    @property
    def options(self) -> dict[str, Any]:
        aliases = {"aliases": list(map(list, self.aliases))} if self.aliases else {}
        return {"values": list(self.values), "unlabelled": self.unlabelled, "unit": self.unit} | aliases

    @property
    def spatial_dims(self) -> int:
        return 3 if self.unit == "ml" else 2

    @property
    def channels(self) -> tuple[str, ...]:
        return (BACKGROUND, *self.outputs)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(f"{name}_{self.unit}" for name in self.outputs)

    def strata(self, targets: np.ndarray) -> list[str]:
        """The rarest structure of each case."""
        present = targets > 0
        by_rarity = sorted(range(len(self.outputs)), key=lambda i: (present[:, i].sum(), self.outputs[i]))
        return [next((self.outputs[i] for i in by_rarity if case[i]), BACKGROUND) for case in present]

    def varies(self, targets: np.ndarray) -> np.ndarray:
        return np.logical_or.reduce(targets > 0, axis=0)

    def losses(self, output: Tensor, target: Tensor) -> Tensor:
        return dice_cross_entropy(output, target)

    def describe(self, values: np.ndarray) -> str:
        sizes = zip(self.outputs, values, strict=True)
        return ", ".join(f"{name} {size:.4g} {self.unit}" for name, size in sizes)

    def summarize(self, targets: np.ndarray) -> list[str]:
        return [str(count) for count in (targets > 0).sum(axis=0)]

    def output_scorer(self, predicted: np.ndarray, true: np.ndarray, **measures: np.ndarray) -> Scorer:
        scores = {name: measures.get(name, np.full(len(true), np.nan)) for name in CASE_METRICS}
        known = {name: np.where(np.isnan(true), np.nan, values) for name, values in scores.items()}
        return mean_scorer(known | {"mae": np.abs(predicted - true)})

    @property
    def headline(self) -> list[str]:
        return list(CASE_METRICS)


def without_unlabelled(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Make unlabelled voxels background that is predicted with certainty, which costs nothing in any loss."""
    unlabelled = target == UNLABELLED
    certain = output.new_zeros(output.shape[1], *[1] * (output.dim() - 2))
    certain[0] = _CERTAIN
    return certain.where(unlabelled, output), target.masked_fill(unlabelled, 0).long()


def dice_cross_entropy(logits: Tensor, label: Tensor) -> Tensor:
    """Cross-entropy plus the structures' soft Dice loss over the whole batch, as in nnU-Net.

    It reads nothing back to the host.

    Args:
        logits: `(batch, classes, *axes)`, with the background first.
        label: Class indices, `(batch, 1, *axes)`. Voxels that are `UNLABELLED` count in neither term.
    """
    # Slices come first in memory, so this order needs the least copying.
    log_probabilities = logits.movedim(-1, 2).flatten(2).float().log_softmax(1)
    label = label.movedim(-1, 2).flatten(2)
    truth = (label == torch.arange(logits.shape[1], device=label.device)[:, None]).float()
    probabilities = log_probabilities.exp() * (label != UNLABELLED)
    sizes = truth.sum((0, 2))
    dice = (2 * (probabilities * truth).sum((0, 2)) + 1) / (probabilities.sum((0, 2)) + sizes + 1)
    return 1 - dice[1:].mean() - (log_probabilities * truth).sum() / sizes.sum().clamp(min=1)
