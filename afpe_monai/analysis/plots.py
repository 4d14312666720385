"""The plots of an evaluation and of a comparison, contours on slices, and maps of encodings."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from sklearn import metrics
from torch.nn import functional

from afpe_monai.analysis.clinical import BINS, NORMAL_95, calibration_stages, claims
from afpe_monai.analysis.label_maps import mask_of
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.analysis.report import BLUE, GREY, ORANGE, PAGE_WIDTH, PlotSection, Section, new_panels, plain
from afpe_monai.data.geometry import Source
from afpe_monai.encodings import PositionEncoding, build_encoding
from afpe_monai.errors import InputError
from afpe_monai.tasks import Multiclass, Segmentation, Task
from afpe_monai.tasks.segmentation import UNLABELLED, Groups

MOST_PANELS = 15  # The time to lay out one figure grows with the square of its panels.
POINTS: dict[str, Any] = {"s": 12, "color": BLUE, "alpha": 0.45, "linewidths": 0, "rasterized": True}
GUIDE: dict[str, Any] = {"color": GREY, "linestyle": "--", "linewidth": 1}
MOST_IN_LEGEND = 12
MOST_WORST_SLICES = 24
SHARED_CURVES = {"scale_": "scales", "val_dice_": "val_dice by structure"}
OVERLAY_SLICES = 6
WIDEST = 256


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
    """One panel for each entry of the rows besides `epoch`. Scales share one, as do structures."""
    keys: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for row in history for key in row if key != "epoch"):
        panel = next((title for start, title in SHARED_CURVES.items() if key.startswith(start)), key)
        keys.setdefault(panel, []).append(key)

    def draw(panel: Axes, *own: str) -> None:
        for key in own:
            epochs, values = zip(*((row["epoch"], row[key]) for row in history if key in row), strict=True)
            label = plain(key.removeprefix("val_dice_").replace("scale_", "axis "))
            panel.plot(epochs, values, marker="." * (len(epochs) < 30), label=label)
        if own[0].startswith(tuple(SHARED_CURVES)) and len(own) <= MOST_IN_LEGEND:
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
        is_filled = not highlighted or highlighted[index]
        colour = BLUE if is_filled else GREY
        panel.plot(bounds, [index, index], color=colour, linewidth=2)
        panel.plot(value, index, "o", color=colour, markerfacecolor=colour if is_filled else "white")
    if zero_line:
        panel.axvline(0, color=ORANGE, linewidth=1, zorder=0)
    panel.set_yticks(range(len(rows)), labels)
    panel.set(ylim=(len(rows) - 0.4, -0.6), xlabel=plain(axis_label, 60))
    panel.grid(axis="x", color="#e1e5ea")
    return figure


def similarity_map(encoding: PositionEncoding, grid_size: Sequence[int]) -> np.ndarray:
    """The cosine similarity of every patch of the grid to the central one, in the grid's shape."""
    with torch.no_grad():
        features = functional.normalize(encoding.on_grid(grid_size), dim=-1)
        return (features @ features[tuple(size // 2 for size in grid_size)]).cpu().numpy()


def similarity_maps(
    encodings: Mapping[str, PositionEncoding], grid_size: Sequence[int], axes: tuple[int, int] = (0, -1)
) -> Figure:
    """A panel for each titled encoding: the plane through the central patch, with `axes` down and across."""
    count = len(grid_size)
    plane = {axis % count for axis in axes if -count <= axis < count}
    if len(plane) != 2:
        raise InputError(f"A map needs two different axes of the grid {list(grid_size)}, not {list(axes)}.")
    down, across = (axis % count for axis in axes)
    through_centre = tuple(slice(None) if axis in plane else size // 2 for axis, size in enumerate(grid_size))

    figure, panels = new_panels(len(encodings), columns=4, size=(2.4, 2.4))
    for panel, (title, encoding) in zip(panels, encodings.items(), strict=True):
        similarity = similarity_map(encoding, grid_size)[through_centre]
        image = panel.imshow(
            similarity if down < across else similarity.T, cmap="magma", vmin=0, vmax=1, interpolation="none"
        )
        panel.set_title(plain(title), fontsize=10)
        panel.set(xticks=[], yticks=[], frame_on=False)
        panel.set_xlabel(f"axis {across}", fontsize=9)
        panel.set_ylabel(f"axis {down}", fontsize=9)
    figure.colorbar(image, ax=panels, label="Similarity to the centre", extend="min", shrink=0.8, pad=0.02)
    return figure


def encodings_at(
    scales: Sequence[float], *more_scales: Sequence[float], dim: int = 768, seed: int = 0
) -> dict[str, PositionEncoding]:
    """SPE, IFPE, and one AFPE for each set of scales, under titles for `similarity_maps`."""
    axes = len(scales)
    encodings = {
        "SPE": build_encoding("spe", dim, axes),
        "IFPE, scale 1": build_encoding("ifpe", dim, axes, seed=seed),
    }
    for each in (scales, *more_scales):
        title = "AFPE, scales " + ", ".join(f"{scale:.3g}" for scale in each)
        encodings[title] = build_encoding("afpe", dim, axes, each, seed=seed)
    return encodings


class Snapshot(NamedTuple):
    """One slice. The three arrays cover the same field of view, whose `extent` is its height and width."""

    image: np.ndarray
    predicted: np.ndarray
    true: np.ndarray
    extent: tuple[float, float]

    @classmethod
    def of(cls, stacks: Sequence[np.ndarray], source: Source, index: int | None = None) -> "Snapshot":
        """From the stacks of those three arrays. By default the slice in which the label maps cover most."""
        _, predicted, true = stacks
        if index is None:
            index = int(((predicted > 0) | ((true > 0) & (true != UNLABELLED))).sum(axis=(0, 1)).argmax())
        turn = slice(None, None, -1 if source.is_volume else 1)  # A volume's first axis runs across.
        planes = [stack[..., index].transpose(*[0, 1][turn]) for stack in stacks]
        small = [
            plane[:: len(plane) // WIDEST + 1, :: plane.shape[1] // WIDEST + 1].copy() for plane in planes
        ]
        height, width = np.multiply(true.shape[:2], source.spacing[:2])[turn]
        return cls(small[0], small[1], small[2], (height, width))


def colour_of(index: int) -> tuple[float, float, float]:
    return colormaps["Set1"]([1, 2, 0, 4, 3, 5, 7, 6][(index - 1) % 8])[:3]


def contour_sections(predictions: Predictions, snapshots: Mapping[str, Snapshot]) -> list[Section]:
    """The best, the median and the worst case by mean Dice, each under its number."""
    cases = enumerate(zip(predictions.ids, predictions.measures.get("dice", ()), strict=False))
    ranked = sorted(
        (float(np.nanmean(dice)), row)
        for row, (name, dice) in cases
        if name in snapshots and np.isfinite(dice).any()
    )
    if not ranked:
        return []
    shown = {"Best": ranked[-1], "Median": ranked[len(ranked) // 2], "Worst": ranked[0]}
    titled = [
        (f"{rank}, Dice {dice:.3f}: case {row + 1}", snapshots[predictions.ids[row]])
        for rank, (dice, row) in shown.items()
    ]
    note = "Solid lines are predicted, and dotted ones true. Each is the slice in which they cover most."
    return [PlotSection("Contours", contour_panels(titled, predictions.task), note)]


WorstSlices = Mapping[tuple[str, int], Snapshot]  # By the case's id and the structure's place.


def choose_worst(predictions: Predictions, slices: WorstSlices) -> WorstSlices:
    """Each structure's of the case with the lowest Dice, the worst first."""
    rows, worst = {name: row for row, name in enumerate(predictions.ids)}, dict[int, str]()
    scored = [(predictions.measures["dice"][rows[name], index], rows[name], index) for name, index in slices]
    for _, row, index in sorted(each for each in scored if np.isfinite(each[0])):
        worst.setdefault(index, predictions.ids[row])
    return {(name, index): slices[name, index] for index, name in worst.items()}


def worst_slice_sections(predictions: Predictions, slices: WorstSlices) -> list[Section]:
    titled = []
    for (name, index), snapshot in choose_worst(predictions, slices).items():
        dice = predictions.measures["dice"][row := predictions.ids.index(name), index]
        titled.append((f"{predictions.task.outputs[index][:16]}, Dice {dice:.3f}: case {row + 1}", snapshot))
    if not titled:
        return []
    figure = contour_panels(titled[:MOST_WORST_SLICES], predictions.task)
    note = f"For up to {MOST_WORST_SLICES} structures, the slice with most errors in the case of lowest Dice."
    return [PlotSection("Worst slices", figure, note)]


def overlay_sheet(image: np.ndarray, labels: np.ndarray, source: Source, task: Task) -> Figure:
    """The predicted contours on slices that are spread over all that have any."""
    found = np.flatnonzero(labels.any(axis=(0, 1))) if labels.any() else np.array([labels.shape[-1] // 2])
    shown = np.unique(found[np.linspace(0, len(found) - 1, OVERLAY_SLICES).round().astype(int)]).tolist()
    stacks = image, labels, np.broadcast_to(np.uint8(0), labels.shape)
    return contour_panels(
        [(f"{index + 1} of {labels.shape[-1]}", Snapshot.of(stacks, source, index)) for index in shown], task
    )


def contour_panels(titled: Sequence[tuple[str, Snapshot]], task: Task) -> Figure:
    assert isinstance(task, Segmentation)
    names = task.outputs
    figure, panels = new_panels(len(titled), columns=3, size=(PAGE_WIDTH / 3, PAGE_WIDTH / 3 + 0.6))
    for panel, (title, snapshot) in zip(panels, titled, strict=True):
        _draw(panel, snapshot, task.members)
        panel.set_title(plain(title, 36), fontsize=9)
    lines = [Line2D([], [], color=colour_of(index)) for index in range(1, len(names) + 1)]
    if len(names) <= MOST_IN_LEGEND:
        figure.legend(lines, list(map(plain, names)), loc="outside lower center", ncols=6, frameon=False)
    return figure


def _draw(panel: Axes, snapshot: Snapshot, structures: Groups) -> None:
    height, width = snapshot.extent
    panel.imshow(snapshot.image, cmap="gray", extent=(0, width, height, 0))
    for labels, style in ((snapshot.true, ":"), (snapshot.predicted, "-")):
        rows, columns = ((np.arange(-1, n + 1) + 0.5) / n for n in labels.shape)
        for index, classes in enumerate(structures, start=1):
            if (inside := mask_of(labels, classes)).any():
                options: dict = {"colors": [colour_of(index)], "linestyles": style, "linewidths": 1}
                panel.contour(columns * width, rows * height, np.pad(inside, 1), [0.5], **options)
    panel.set(xlim=(0, width), ylim=(height, 0))
    _zoom_in(panel, snapshot)
    panel.axis("off")


def _zoom_in(panel: Axes, snapshot: Snapshot) -> None:
    """On a square of twice the size of the foreground."""
    foreground = (snapshot.predicted > 0) | (snapshot.true > 0)
    points = np.argwhere(foreground) / foreground.shape * snapshot.extent
    if len(points):
        middle, reach = (points.min(axis=0) + points.max(axis=0)) / 2, max(np.ptp(points, axis=0).max(), 20)
        (top, left), (bottom, right) = (middle - reach).clip(0), (middle + reach).clip(max=snapshot.extent)
        panel.set(xlim=(left, right), ylim=(bottom, top))
