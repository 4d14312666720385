"""Plots of one run, and of differences between runs. Each returns a Matplotlib figure."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import confusion_matrix, precision_recall_curve, roc_curve

from afpe_monai.analysis.canvas import BLUE, GREY, ORANGE, PAGE_WIDTH, new_panels, plain
from afpe_monai.analysis.metrics import known_truth, score
from afpe_monai.analysis.predictions import Predictions


def learning_curves(history: Sequence[Mapping[str, float]]) -> Figure:
    """One panel for each entry of the rows besides `epoch`. `scale_0`, `scale_1`, ... share a panel."""
    panel_keys: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for row in history for key in row if key != "epoch"):
        panel_keys.setdefault("scales" if key.startswith("scale_") else key, []).append(key)

    figure, panels = new_panels(len(panel_keys), columns=3, size=(PAGE_WIDTH / 3, 2.5))
    for panel, (title, keys) in zip(panels, panel_keys.items(), strict=True):
        for key in keys:
            rows = [row for row in history if key in row]
            panel.plot(
                [row["epoch"] for row in rows],
                [row[key] for row in rows],
                marker="." if len(rows) < 30 else None,
                label=key.replace("scale_", "axis "),
            )
        if title == "scales":
            panel.legend(frameon=False, fontsize=9)
        panel.set_title(plain(title), fontsize=10)
        panel.set_xlabel("Epoch")
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    return figure


def class_curves(predictions: Predictions, roc: bool, outputs: Sequence[int]) -> Figure:
    """A panel for each of these classes: its ROC curve, or its precision-recall curve."""
    metric = "auroc" if roc else "auprc"
    scores, truth = score(predictions), known_truth(predictions)

    figure, panels = new_panels(len(outputs), columns=5, size=(2.0, 2.25) if len(outputs) > 3 else (3.0, 3.2))
    for panel, output in zip(panels, outputs, strict=True):
        known = ~np.isnan(truth[:, output])
        true, predicted = truth[known, output], predictions.predicted[known, output]
        if roc:
            false_positive_rate, recall, _ = roc_curve(true, predicted)
            panel.plot(false_positive_rate, recall, color=BLUE)
        else:
            precision, recall, _ = precision_recall_curve(true, predicted)
            panel.plot(recall, precision, color=BLUE, drawstyle="steps-post")
        panel.plot([0, 1], [0, 1] if roc else [true.mean()] * 2, color=GREY, linestyle="--", linewidth=1)
        name = predictions.task.outputs[output]
        panel.set_title(f"{plain(name, 24)}\n{metric.upper()} {scores[f'{metric}_{name}']:.3f}", fontsize=9)
        panel.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
    figure.supxlabel("False-positive rate" if roc else "Recall", fontsize=10)
    figure.supylabel("True-positive rate" if roc else "Precision", fontsize=10)
    return figure


def confusion(predictions: Predictions) -> Figure:
    """Counts of cases by true and predicted class, shaded by their share of the true class."""
    truth, names = known_truth(predictions), [plain(name) for name in predictions.task.outputs]
    known, classes = ~np.isnan(truth).any(axis=1), np.arange(len(names))
    counts = confusion_matrix(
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


def predicted_against_true(predictions: Predictions, outputs: Sequence[int]) -> Figure:
    """A scatter plot for each of these outputs, with the line of equality."""
    names = [predictions.task.outputs[output] for output in outputs]
    figure, panels = new_panels(len(names), columns=3, size=(min(4.2, PAGE_WIDTH / min(len(names), 3)), 4.0))
    for panel, name, predicted, true in zip(
        panels,
        names,
        predictions.predicted[:, outputs].T,
        known_truth(predictions)[:, outputs].T,
        strict=True,
    ):
        panel.scatter(true, predicted, s=12, color=BLUE, alpha=0.45, linewidths=0, rasterized=True)
        bounds = (*panel.get_xlim(), *panel.get_ylim())
        limits = (min(bounds), max(bounds))
        panel.plot(limits, limits, color=GREY, linestyle="--", linewidth=1)
        panel.set(xlim=limits, ylim=limits, aspect="equal", xlabel="True", ylabel="Predicted")
        panel.set_title(plain(name), fontsize=10)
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
