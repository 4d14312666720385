"""The tasks whose targets stand in a table: classes, findings and measurements."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from afpe_monai.errors import InputError
from afpe_monai.tables import name_key
from afpe_monai.tasks.base import Direction, Scorer, Task, divide, error_scorer, ranking_scorer

DESCRIBED_CLASSES = 3
CASES_PER_QUANTILE = 20
MAX_QUANTILES = 10


class Classification(Task):
    """Targets are 1 or 0 for each class, and predictions are probabilities."""

    gives_probabilities = True
    unscorable = "no positive or no negative case"

    def strata(self, targets: np.ndarray) -> list[str]:
        """Each case's rarest class. Classes count by name, so their order does not matter."""
        positive, keys = targets == 1, list(map(name_key, self.outputs))
        order = np.lexsort((keys, positive.sum(axis=0)))
        return [keys[order[row.argmax()]] if row.any() else "" for row in positive[:, order]]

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

    def start_head(self, head: nn.Linear, targets: Tensor, match_targets: bool) -> None:
        if match_targets:
            head.bias.copy_(targets.nanmean(dim=0).nan_to_num(0.01).logit(eps=1e-3))

    def summarize(self, targets: np.ndarray) -> list[str]:
        return [f"{(column == 1).sum():,} of {(~np.isnan(column)).sum():,}" for column in targets.T]

    def chance(self, true: np.ndarray) -> dict[str, float]:
        return {"auprc": float(np.nanmean(true, axis=0).mean()) if true.size else np.nan}


class Regression(Task):
    """Numbers in their own units."""

    kind = "regression"
    metrics: ClassVar[Mapping[str, Direction]] = {"r2": "higher", "mae": "lower", "rmse": "lower"}
    figures = ("scatter",)
    unscorable = "no R² without two different true values"

    def strata(self, targets: np.ndarray) -> list[str]:
        """Quantiles of the output whose name sorts first, so the order of the outputs does not matter."""
        values = targets[:, self.outputs.index(min(self.outputs))]
        count = int(np.clip(len(values) // CASES_PER_QUANTILE, 1, MAX_QUANTILES))
        edges = np.quantile(values, np.arange(1, count) / count)
        return [str(quantile) for quantile in np.searchsorted(edges, values)]

    def losses(self, output: Tensor, target: Tensor) -> Tensor:
        return functional.mse_loss(output, target, reduction="none")

    def start_head(self, head: nn.Linear, targets: Tensor, match_targets: bool) -> None:
        """Start at the mean target and, with `match_targets`, with the targets' spread."""
        mean = targets.nanmean(dim=0)
        head.bias.copy_(mean.nan_to_num())
        if match_targets:
            head.weight *= (targets - mean).square().nanmean(dim=0).sqrt().nan_to_num(1).unsqueeze(1)

    def target_range(self, targets: np.ndarray) -> list[list[float]]:
        known = [column[~np.isnan(column)].tolist() for column in targets.T]
        return [[min(values, default=0), max(values, default=0)] for values in known]

    def describe(self, values: np.ndarray) -> str:
        named = zip(self.outputs, values, strict=True)
        return ", ".join(f"{name} {value:.4g}" for name, value in named if not math.isnan(value))

    def summarize(self, targets: np.ndarray) -> list[str]:
        return [f"{low:.4g} to {high:.4g}" for low, high in self.target_range(targets)]

    def output_scorer(self, predicted: np.ndarray, true: np.ndarray) -> Scorer:
        return error_scorer(predicted, true)

    @property
    def metric_names(self) -> list[str]:
        return super().metric_names if len(self.outputs) > 1 else list(self.metrics)

    @property
    def headline(self) -> list[str]:
        return self.metric_names
