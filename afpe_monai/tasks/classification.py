"""One class for each case, or any number of findings."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
from scipy import special
from torch import Tensor, nn
from torch.nn import functional

from afpe_monai.errors import InputError
from afpe_monai.tables import name_key
from afpe_monai.tasks.base import Direction, Task
from afpe_monai.tasks.scorers import Scorer, divide, ranking_scorer

DESCRIBED_CLASSES = 3


class Classification(Task):
    """Targets are 1 or 0 for each class, and predictions are probabilities."""

    gives_probabilities = True
    unscorable = "no positive or no negative case"

    def strata(self, targets: np.ndarray) -> list[str]:
        """Each case's rarest class. Classes count by name, so their order does not matter."""
        positive, keys = targets == 1, list(map(name_key, self.outputs))
        order = np.lexsort((keys, positive.sum(axis=0)))
        return [keys[order[row.argmax()]] if row.any() else "" for row in positive[:, order]]

    @abstractmethod
    def tempered(self, probabilities: np.ndarray, temperature: float) -> np.ndarray:
        """What the probabilities become when their logits are divided by `temperature`."""

    def class_weights(self, stated: str | Sequence[float], targets: np.ndarray) -> np.ndarray:
        if isinstance(stated, str):
            return self.balanced_weights(targets)
        if len(stated) != len(self.outputs):
            raise InputError(
                f"class_weights has {len(stated)} number(s). Give one for each of {', '.join(self.outputs)}."
            )
        return np.array(stated, dtype=float)

    def balanced_weights(self, targets: np.ndarray) -> np.ndarray:
        """The weights with which all classes count alike."""
        counts = (targets == 1).sum(axis=0)
        return counts.sum() / np.count_nonzero(counts) / counts.clip(min=1)

    def describe(self, values: np.ndarray) -> str:
        likeliest = np.argsort(-values)[:DESCRIBED_CLASSES]
        return ", ".join(f"{self.outputs[index]} {values[index]:.2f}" for index in likeliest)

    def summarize(self, targets: np.ndarray) -> list[str]:
        return [f"{(column == 1).sum():,}" for column in targets.T]

    def output_scorer(self, predicted: np.ndarray, true: np.ndarray) -> Scorer:
        return ranking_scorer(predicted, true)


class Multiclass(Classification):
    """Exactly one class for each case."""

    kind = "multiclass"
    metrics: ClassVar[Mapping[str, Direction]] = {"auroc": "higher", "accuracy": "higher"}
    overall_metrics: ClassVar[tuple[str, ...]] = ("accuracy",)
    figures = ("classes", "confusion", "roc")

    def losses(self, output: Tensor, target: Tensor) -> Tensor:
        return functional.cross_entropy(output, target, reduction="none")

    def weigh(self, losses: Tensor, target: Tensor, class_weights: Tensor) -> Tensor:
        return losses * (target * class_weights).sum(dim=1)

    def activate(self, output: Tensor) -> Tensor:
        return output.softmax(dim=-1)

    def tempered(self, probabilities: np.ndarray, temperature: float) -> np.ndarray:
        return special.softmax(np.log(probabilities.clip(1e-300)) / temperature, axis=-1)

    def scorer(
        self, predicted: np.ndarray, true: np.ndarray, left_out: Sequence[str] = (), **measures: np.ndarray
    ) -> Scorer:
        by_class, labelled = super().scorer(predicted, true, left_out), ~np.isnan(true).any(axis=1)
        correct = labelled & (predicted.argmax(axis=1) == true.argmax(axis=1))
        return lambda weights: by_class(weights) | {"accuracy": divide(correct @ weights, labelled @ weights)}


class Multilabel(Classification):
    """Findings that are each present, absent or unknown."""

    kind = "multilabel"
    metrics: ClassVar[Mapping[str, Direction]] = {"auprc": "higher", "auroc": "higher"}
    figures = ("classes", "precision-recall")

    def losses(self, output: Tensor, target: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(output, target, reduction="none")

    def balanced_weights(self, targets: np.ndarray) -> np.ndarray:
        """The weights with which each finding's positive cases count as much as its negative ones."""
        return (targets == 0).sum(axis=0).clip(min=1) / (targets == 1).sum(axis=0).clip(min=1)

    def weigh(self, losses: Tensor, target: Tensor, class_weights: Tensor) -> Tensor:
        return losses * (target * class_weights + 1 - target)

    def activate(self, output: Tensor) -> Tensor:
        return output.sigmoid()

    def tempered(self, probabilities: np.ndarray, temperature: float) -> np.ndarray:
        return special.expit(special.logit(probabilities.clip(1e-300, 1 - 1e-16)) / temperature)

    def start_head(self, head: nn.Linear, targets: Tensor, match_targets: bool) -> None:
        if match_targets:
            head.bias.copy_(targets.nanmean(dim=0).nan_to_num(0.01).logit(eps=1e-3))

    def summarize(self, targets: np.ndarray) -> list[str]:
        return [f"{(column == 1).sum():,} of {(~np.isnan(column)).sum():,}" for column in targets.T]

    def chance(self, true: np.ndarray) -> dict[str, float]:
        return {"auprc": float(np.nanmean(true, axis=0).mean()) if true.size else np.nan}
