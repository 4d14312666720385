"""One or more measurements for each case."""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from afpe_monai.tasks.base import Direction, Task
from afpe_monai.tasks.scorers import Scorer, error_scorer

CASES_PER_QUANTILE = 20
MAX_QUANTILES = 10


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
