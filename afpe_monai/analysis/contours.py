"""Pictures of a segmentation's contours on its scan."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from afpe_monai.analysis.canvas import PAGE_WIDTH, new_panels, plain
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.analysis.report import PlotSection, Section
from afpe_monai.tasks.segmentation import UNLABELLED

MOST_IN_LEGEND = 12
WIDEST = 256


class Snapshot(NamedTuple):
    """One slice. The three arrays cover the same field of view, whose `extent` is its height and width."""

    image: np.ndarray
    predicted: np.ndarray
    true: np.ndarray
    extent: tuple[float, float]

    @classmethod
    def of(
        cls, image: np.ndarray, predicted: np.ndarray, true: np.ndarray, spacing: Sequence[float]
    ) -> "Snapshot":
        """The slice of these stacks in which the two label maps cover most."""
        index = int(((predicted > 0) | ((true > 0) & (true != UNLABELLED))).sum(axis=(0, 1)).argmax())
        planes = [stack[..., index] for stack in (image, predicted, true)]
        small = [
            plane[:: len(plane) // WIDEST + 1, :: plane.shape[1] // WIDEST + 1].copy() for plane in planes
        ]
        return cls(small[0], small[1], small[2], (true.shape[0] * spacing[0], true.shape[1] * spacing[1]))

    def transposed(self) -> "Snapshot":
        return Snapshot(self.image.T, self.predicted.T, self.true.T, self.extent[::-1])


def colour_of(place: int) -> tuple[float, float, float]:
    return colormaps["Set1"]([1, 2, 0, 4, 3, 5, 7, 6][(place - 1) % 8])[:3]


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
    return [PlotSection("Contours", contour_panels(titled, predictions.task.outputs), note)]


def contour_panels(titled: Sequence[tuple[str, Snapshot]], names: Sequence[str]) -> Figure:
    figure, panels = new_panels(len(titled), columns=3, size=(PAGE_WIDTH / 3, PAGE_WIDTH / 3 + 0.6))
    for panel, (title, snapshot) in zip(panels, titled, strict=True):
        _draw(panel, snapshot, len(names))
        panel.set_title(plain(title, 36), fontsize=9)
    lines = [Line2D([], [], color=colour_of(place)) for place in range(1, len(names) + 1)]
    if len(names) <= MOST_IN_LEGEND:
        figure.legend(lines, list(map(plain, names)), loc="outside lower center", ncols=6, frameon=False)
    return figure


def _draw(panel: Axes, snapshot: Snapshot, structures: int) -> None:
    height, width = snapshot.extent
    panel.imshow(snapshot.image, cmap="gray", extent=(0, width, height, 0))
    for labels, style in ((snapshot.true, ":"), (snapshot.predicted, "-")):
        rows, columns = ((np.arange(-1, n + 1) + 0.5) / n for n in labels.shape)
        for place in np.unique(labels[(labels > 0) & (labels <= structures)]).tolist():
            options: dict = {"colors": [colour_of(place)], "linestyles": style, "linewidths": 1}
            panel.contour(columns * width, rows * height, np.pad(labels == place, 1), [0.5], **options)
    panel.set(xlim=(0, width), ylim=(height, 0))
    _zoom_in(panel, snapshot)
    panel.axis("off")


def _zoom_in(panel: Axes, snapshot: Snapshot) -> None:
    """On a square of twice the size of what is marked."""
    marked = (
        np.argwhere((snapshot.predicted > 0) | (snapshot.true > 0)) / snapshot.true.shape * snapshot.extent
    )
    if len(marked):
        middle, reach = (marked.min(axis=0) + marked.max(axis=0)) / 2, max(np.ptp(marked, axis=0).max(), 20)
        (top, left), (bottom, right) = (middle - reach).clip(0), (middle + reach).clip(max=snapshot.extent)
        panel.set(xlim=(left, right), ylim=(bottom, top))
