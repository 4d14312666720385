"""The plots of an evaluation and of a comparison, as sections of a report."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn import metrics

from afpe_monai.analysis.canvas import BLUE, GREY, ORANGE, PAGE_WIDTH, new_panels, plain
from afpe_monai.analysis.clinical import BINS, NORMAL_95, calibration_stages, claims
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.analysis.report import PlotSection
from afpe_monai.tasks import Multiclass

MOST_PANELS = 15  # The time to lay out one figure grows with the square of its panels.
POINTS: dict[str, Any] = {"s": 12, "color": BLUE, "alpha": 0.45, "linewidths": 0, "rasterized": True}
GUIDE: dict[str, Any] = {"color": GREY, "linestyle": "--", "linewidth": 1}


def evaluation_plots(cases: Predictions) -> list[PlotSection]:
    """The figures that the task names, and those of calibration or agreement."""
    task, true, scorable = cases.task, cases.truth, cases.scorable
    known = ~np.isnan(true)
    outputs = {
        name: (true[known[:, i], i], cases.predicted[known[:, i], i]) for i, name in enumerate(task.outputs)
    }
    scored = {name: pair for (name, pair), ok in zip(outputs.items(), scorable, strict=True) if ok}
    sections = []
    if "scatter" in task.figures:
        sections += _panels(
            "Predicted against true", "The dashed line is a perfect prediction.", _scatter, outputs
        )
    if "confusion" in task.figures:
        note = "Numbers of cases, shaded by their share of the true class."
        sections.append(PlotSection("Confusion matrix", _confusion(cases), note))
    curves = partial(_panels, panels=scored, columns=5)
    note = "Each class against the rest. The dashed line is chance."
    if "roc" in task.figures:
        sections += curves("ROC curves", note, _roc)
    if "precision-recall" in task.figures:
        sections += curves("Precision-recall curves", note, _precision_recall)
    if not task.gives_probabilities:
        note = "The lines are the bias and the limits of agreement."
        return sections + _panels("Bland–Altman", note, _bland_altman, scored)
    stages = {
        f"{stage} calibration": claims(cases, own)[1:] for stage, own in calibration_stages(cases).items()
    }
    claim = "the likeliest class" if isinstance(task, Multiclass) else "each finding"
    note = f"The probability of {claim} against how often it is true. A point's area shows its count."
    return sections + _panels("Reliability", note, _reliability, stages)


def learning_curves(history: Sequence[Mapping[str, float]]) -> list[PlotSection]:
    """One panel for each entry of the rows besides `epoch`. `scale_0`, `scale_1`, ... share a panel."""
    keys: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for row in history for key in row if key != "epoch"):
        keys.setdefault("scales" if key.startswith("scale_") else key, []).append(key)

    def draw(panel: Axes, *own: str) -> None:
        for key in own:
            epochs, values = zip(*((row["epoch"], row[key]) for row in history if key in row), strict=True)
            panel.plot(epochs, values, marker="." * (len(epochs) < 30), label=key.replace("scale_", "axis "))
        if own[0].startswith("scale_"):
            panel.legend(frameon=False, fontsize=9)
        panel.set_xlabel("Epoch")
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))

    return _panels("Learning curves", "", draw, keys)


def _panels(
    title: str, note: str, draw: Callable[..., str | None], panels: Mapping[str, Sequence], columns: int = 3
) -> list[PlotSection]:
    """Call `draw(panel, *values)` for each named panel. What it returns goes under the name."""
    sections, names = [], list(panels)
    side = PAGE_WIDTH / (columns if len(names) > 3 else 3)
    for start in range(0, len(names), MOST_PANELS):
        page = names[start : start + MOST_PANELS]
        figure, axes = new_panels(len(page), columns=columns, size=(side, side + 0.2))
        for panel, name in zip(axes, page, strict=True):
            lines = plain(name, round(11 * side)), draw(panel, *panels[name])
            panel.set_title("\n".join(filter(None, lines)), fontsize=10)
        sections.append(PlotSection(title, figure, note))
    return sections


def _unit_square(panel: Axes, xlabel: str, ylabel: str, guide: Sequence[float] = (0, 1)) -> None:
    panel.plot([0, 1], guide, **GUIDE)
    panel.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
    panel.set(xlabel=xlabel, ylabel=ylabel)


def _roc(panel: Axes, true: np.ndarray, predicted: np.ndarray) -> str:
    panel.plot(*metrics.roc_curve(true, predicted)[:2], color=BLUE)
    _unit_square(panel, "False-positive rate", "True-positive rate")
    return f"AUROC {metrics.roc_auc_score(true, predicted):.3f}"


def _precision_recall(panel: Axes, true: np.ndarray, predicted: np.ndarray) -> str:
    precision, recall, _ = metrics.precision_recall_curve(true, predicted)
    panel.plot(recall, precision, color=BLUE, drawstyle="steps-post")
    _unit_square(panel, "Recall", "Precision", [true.mean()] * 2)
    return f"AUPRC {metrics.average_precision_score(true, predicted):.3f}"


def _reliability(panel: Axes, stated: np.ndarray, happened: np.ndarray) -> None:
    bins = np.minimum((stated * BINS).astype(int), BINS - 1)
    _, bins, counts = np.unique(bins, return_inverse=True, return_counts=True)
    x, y = (np.bincount(bins, values) / counts for values in (stated, happened))
    panel.plot(x, y, color=BLUE, linewidth=1)
    panel.scatter(x, y, s=6 + 200 * counts / counts.sum(), color=BLUE, clip_on=False)
    _unit_square(panel, "Probability", "Observed rate")


def _scatter(panel: Axes, true: np.ndarray, predicted: np.ndarray) -> None:
    panel.scatter(true, predicted, **POINTS)
    bounds = (*panel.get_xlim(), *panel.get_ylim())
    limits = (min(bounds), max(bounds))
    panel.plot(limits, limits, **GUIDE)
    panel.set(xlim=limits, ylim=limits, aspect="equal", xlabel="True", ylabel="Predicted")


def _bland_altman(panel: Axes, true: np.ndarray, predicted: np.ndarray) -> None:
    errors = predicted - true
    panel.scatter((predicted + true) / 2, errors, **POINTS)
    reach = NORMAL_95 * errors.std(ddof=1) if len(errors) > 1 else 0
    for offset, style in ((0, "-"), (-reach, "--"), (reach, "--")):
        panel.axhline(errors.mean() + offset, color=ORANGE, linestyle=style, linewidth=1)
    panel.set(xlabel="Mean of predicted and true", ylabel="Predicted minus true")


def _confusion(predictions: Predictions) -> Figure:
    """Counts of cases by true and predicted class, shaded by their share of the true class."""
    truth, names = predictions.truth, [plain(name) for name in predictions.task.outputs]
    known, classes = ~np.isnan(truth).any(axis=1), np.arange(len(names))
    counts = metrics.confusion_matrix(
        truth[known].argmax(axis=1), predictions.predicted[known].argmax(axis=1), labels=classes
    )
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)

    side = min(PAGE_WIDTH, 3 + 0.3 * len(names))
    figure, (panel,) = new_panels(1, columns=1, size=(side, side))
    panel.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.55 else "black"
        panel.text(column, row, counts[row, column], color=colour, ha="center", va="center", fontsize=9)
    panel.set_xticks(classes, names, rotation=45, ha="right", rotation_mode="anchor")
    panel.set_yticks(classes, names)
    panel.set(xlabel="Predicted", ylabel="True")
    return figure


def intervals(
    rows: Sequence[tuple[str, float, tuple[float, float]]],
    axis_label: str,
    *,
    highlighted: Sequence[bool] = (),
    zero_line: bool = False,
) -> Figure:
    """A point and a bar for each `(name, value, (low, high))`, from the top down."""
    labels = [plain(name, 50) for name, _, _ in rows]
    row_height = 0.3 + 0.15 * max(label.count("\n") for label in labels)
    figure, (panel,) = new_panels(1, columns=1, size=(8.0, 0.9 + row_height * len(rows)))
    for index, (_, value, bounds) in enumerate(rows):
        marked = not highlighted or highlighted[index]
        colour = BLUE if marked else GREY
        panel.plot(bounds, [index, index], color=colour, linewidth=2)
        panel.plot(value, index, "o", color=colour, markerfacecolor=colour if marked else "white")
    if zero_line:
        panel.axvline(0, color=ORANGE, linewidth=1, zorder=0)
    panel.set_yticks(range(len(rows)), labels)
    panel.set(ylim=(len(rows) - 0.4, -0.6), xlabel=plain(axis_label, 60))
    panel.grid(axis="x", color="#e1e5ea")
    return figure
