"""What every task answers, and the weighted scorers that their metrics are built from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
from scipy import sparse
from torch import Tensor, nn

from afpe_monai.errors import InputError, unknown_name
from afpe_monai.tables import name_key

# Takes weights of shape (cases, resamples) and gives each metric's value in each resample.
Scorer = Callable[[np.ndarray], dict[str, np.ndarray]]
Direction = Literal["higher", "lower"]
# Of all tasks, because a study or a search stores only its metric's name.
_DIRECTIONS: dict[str, Direction] = {}


def ranking_scorer(predicted: np.ndarray, true: np.ndarray) -> Scorer:
    """AUROC and average precision of one class against the rest."""
    # Both change only at the score of a positive, so the cases can be pooled at and between those scores.
    positive, negative = np.flatnonzero(true == 1), np.flatnonzero(true == 0)
    thresholds = np.unique(-predicted[positive])

    def pool(cases: np.ndarray, side: Literal["left", "right"]) -> sparse.csr_array:
        bins = thresholds.searchsorted(-predicted[cases], side)
        return sparse.csr_array((np.ones(len(cases)), (bins, cases)), shape=(len(thresholds) + 1, len(true)))

    positives_at = pool(positive, "left")
    negatives_reaching, negatives_exceeding = pool(negative, "left"), pool(negative, "right")

    def scorer(weights: np.ndarray) -> dict[str, np.ndarray]:
        hits = positives_at @ weights
        at_or_above = (negatives_reaching @ weights).cumsum(axis=0)
        above = (negatives_exceeding @ weights).cumsum(axis=0)
        recalled = hits.cumsum(axis=0)
        positives, negatives = recalled[-1], at_or_above[-1]
        pairs_lost = (hits * (above + at_or_above)).sum(axis=0) / 2  # A tie counts half.
        precision = recalled / np.maximum(recalled + at_or_above, 1)
        return {
            "auroc": 1 - divide(pairs_lost, positives * negatives),
            "auprc": divide((hits * precision).sum(axis=0), positives * (negatives > 0)),
        }

    return scorer


def error_scorer(predicted: np.ndarray, true: np.ndarray) -> Scorer:
    """R², MAE and RMSE of one output."""
    known = ~np.isnan(true)
    error = np.where(known, predicted - true, 0)
    centred = np.where(known, true - (true[known].mean() if known.any() else 0), 0)
    terms = np.array([known, np.abs(error), error**2, centred, centred**2])

    def scorer(weights: np.ndarray) -> dict[str, np.ndarray]:
        count, absolute_error, squared_error, total, squares = terms @ weights
        variation = squares - divide(total**2, count)
        variation[variation <= 1e-12 * squares] = 0  # What rounding leaves of a constant.
        return {
            "r2": 1 - divide(squared_error, variation),
            "mae": divide(absolute_error, count),
            "rmse": np.sqrt(divide(squared_error, count)),
        }

    return scorer


def mean_scorer(values: Mapping[str, np.ndarray]) -> Scorer:
    """The mean of each of these scores of the cases, without those that are NaN."""
    return lambda weights: {
        name: divide(np.nan_to_num(scores) @ weights, ~np.isnan(scores) @ weights)
        for name, scores in values.items()
    }


def divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.nan)


@dataclass(frozen=True)
class Task(ABC):
    """A kind of prediction, with the name of each output in the network's order.

    Targets are `(cases, outputs)`, and NaN where unknown. A manifest's cells are read as classes for a
    subclass of `Multiclass`, as findings for one of `Multilabel`, and otherwise as numbers.

    Attributes:
        kind: The key that bundles store. For a class from outside the package, `module.Class`.
        metrics: Which way each metric is better. The first is the default. Names hold no underscore.
        overall_metrics: Those that have no value for a single output.
        gives_probabilities: Whether predictions are probabilities of classes, and not measurements.
        figures: The parts of the report, from "classes", "confusion", "roc", "precision-recall", "scatter",
            "structures".
        is_dense: Whether the network gives its outputs for every voxel.
        unscorable: Why an output whose targets never vary has no score.
    """

    outputs: tuple[str, ...]

    kind: ClassVar[str]
    metrics: ClassVar[Mapping[str, Direction]] = {}
    overall_metrics: ClassVar[tuple[str, ...]] = ()
    gives_probabilities: ClassVar[bool] = False
    figures: ClassVar[tuple[str, ...]] = ()
    unscorable: ClassVar[str] = "its true values never vary"
    is_dense: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "read_target"):  # It would be ignored in silence.
            raise TypeError(
                "A task reads no table. Remove read_target, and put its numbers into the manifest."
            )
        if "kind" not in vars(cls):
            cls.kind = f"{cls.__module__}.{cls.__qualname__}"
        for name, direction in cls.metrics.items():
            if "_" in name or _DIRECTIONS.setdefault(name, direction) != direction:
                raise TypeError(
                    f"Rename the metric {name!r}: it has an underscore, or another direction elsewhere."
                )

    @classmethod
    def restore(cls, channels: Sequence[str], options: Mapping[str, Any]) -> Self:
        """The task that a bundle stored as its `channels` and `options`."""
        return cls(tuple(channels))

    @property
    def options(self) -> dict[str, Any]:
        return {}

    @property
    def channels(self) -> tuple[str, ...]:
        """What each of the network's output channels stands for."""
        return self.outputs

    @property
    def columns(self) -> tuple[str, ...]:
        """What follows `pred_` and `true_` in predictions.csv, for each output."""
        return self.outputs

    @abstractmethod
    def strata(self, targets: np.ndarray) -> list[str]:
        """For each case, the name of a subset that a split should spread evenly."""

    def varies(self, targets: np.ndarray) -> np.ndarray:
        """Which outputs have targets that something can be learned from, or scored on."""
        return np.array([len(np.unique(column[~np.isnan(column)])) > 1 for column in targets.T], dtype=bool)

    @abstractmethod
    def losses(self, output: Tensor, target: Tensor) -> Tensor:
        """The loss of each case, or of each of its outputs. Unknown targets come as 0, and do not count."""

    def class_weights(self, stated: str | Sequence[float], targets: np.ndarray) -> np.ndarray:
        """One weight for each output, from the setting `class_weights` and the training targets."""
        raise InputError(f"class_weights is for classes, and the task is {self.kind}. Leave it out.")

    def weigh(self, losses: Tensor, target: Tensor, class_weights: Tensor) -> Tensor:
        """`losses`, each times the weight that its target has."""
        raise NotImplementedError

    def activate(self, output: Tensor) -> Tensor:
        """Predictions, from the network's output."""
        return output

    def start_head(self, head: nn.Linear, targets: Tensor, match_targets: bool) -> None:  # noqa: B027
        """Fit a new head to the training targets. The paper's recipes go without `match_targets`."""

    def target_range(self, targets: np.ndarray) -> list[list[float]] | None:
        """The least and greatest target of each output, where a prediction can lie outside them."""
        return None

    @abstractmethod
    def describe(self, values: np.ndarray) -> str:
        """One case's prediction in a few words."""

    @abstractmethod
    def summarize(self, targets: np.ndarray) -> list[str]:
        """What the targets of each output come to, in a few characters."""

    @abstractmethod
    def output_scorer(self, predicted: np.ndarray, true: np.ndarray) -> Scorer:
        """The scorer of one output."""

    def scorer(
        self, predicted: np.ndarray, true: np.ndarray, left_out: Sequence[str] = (), **measures: np.ndarray
    ) -> Scorer:
        """The scorer of all `metric_names`. An overall score is the mean of the outputs that have one.

        `measures` are scores of each case and output, such as Dice. `output_scorer` gets a column of each.
        """
        true = np.where(np.isin(self.outputs, left_out), np.nan, true)
        scorers = [
            self.output_scorer(
                predicted[:, i], true[:, i], **{name: each[:, i] for name, each in measures.items()}
            )
            for i in range(len(self.outputs))
        ]

        def score(weights: np.ndarray) -> dict[str, np.ndarray]:
            by_output, scores = [scorer(weights) for scorer in scorers], {}
            for name in by_output[0]:
                values = np.array([output_scores[name] for output_scores in by_output])
                scores[name] = divide(np.nansum(values, axis=0), (~np.isnan(values)).sum(axis=0))
                scores |= {f"{name}_{output}": row for output, row in zip(self.outputs, values, strict=True)}
            return scores

        return score

    def chance(self, true: np.ndarray) -> dict[str, float]:
        """The scores of giving every case one prediction, for metrics where that depends on the data."""
        return {}

    @property
    def metric_names(self) -> list[str]:
        """The overall metrics, then each output's."""
        by_output = [name for name in self.metrics if name not in self.overall_metrics]
        return [*self.metrics, *(f"{name}_{output}" for name in by_output for output in self.outputs)]

    @property
    def headline(self) -> list[str]:
        """The metrics that are worth printing."""
        return list(self.metrics)

    def choose_metric(self, asked: str | None) -> str:
        """The metric that `asked` names, in any spelling; by default the usual one."""
        names = self.metric_names
        if asked is None or asked in names:
            return asked or names[0]
        for name in names:
            if name_key(name) == name_key(str(asked)):
                return name
        raise unknown_name(f"{self.kind} metric", asked, names)


def higher_is_better(metric: str) -> bool:
    """The direction of a metric, overall (`mae`) or for one output (`mae_min`)."""
    family = metric.partition("_")[0]
    if family not in _DIRECTIONS:
        raise unknown_name("metric", metric, _DIRECTIONS)
    return _DIRECTIONS[family] == "higher"
