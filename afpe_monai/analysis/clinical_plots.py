"""The reliability plot and the Bland–Altman plot."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from afpe_monai.analysis.canvas import BLUE, GREY, ORANGE, PAGE_WIDTH, new_panels, plain
from afpe_monai.analysis.metrics import known_truth
from afpe_monai.analysis.predictions import Predictions


def reliability(curves: Mapping[str, Sequence[np.ndarray]], bins: int) -> Figure:
    """A panel for each pair of stated probabilities and outcomes."""
    figure, panels = new_panels(len(curves), columns=2, size=(3.8, 3.8))
    for panel, (stage, (stated, happened)) in zip(panels, curves.items(), strict=True):
        places = np.minimum((stated * bins).astype(int), bins - 1)
        counts = np.bincount(places)
        x, y = (np.bincount(places, values)[counts > 0] / counts[counts > 0] for values in (stated, happened))
        panel.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1)
        panel.plot(x, y, color=BLUE, linewidth=1)
        panel.scatter(x, y, s=6 + 200 * counts[counts > 0] / counts.sum(), color=BLUE, clip_on=False)
        panel.set(
            xlim=(0, 1.02), ylim=(0, 1.02), aspect="equal", xlabel="Probability", ylabel="Observed rate"
        )
        panel.set_title(f"{stage.capitalize()} calibration" * (len(curves) > 1), fontsize=10)
    return figure


def bland_altman(cases: Predictions, lines: Mapping[str, Sequence[float]]) -> Figure:
    """`lines` are the bias and the two limits, by the task's columns."""
    figure, panels = new_panels(len(lines), columns=3, size=(min(4.6, PAGE_WIDTH / min(len(lines), 3)), 3.4))
    for panel, (name, heights) in zip(panels, lines.items(), strict=True):
        ours, true = (
            values[:, cases.task.columns.index(name)] for values in (cases.predicted, known_truth(cases))
        )
        panel.scatter(
            (ours + true) / 2, ours - true, s=12, color=BLUE, alpha=0.45, linewidths=0, rasterized=True
        )
        for height, style in zip(heights, ("-", "--", "--"), strict=True):
            panel.axhline(height, color=ORANGE, linestyle=style, linewidth=1)
        panel.set(xlabel="Mean of predicted and true", ylabel="Predicted minus true")
        panel.set_title(plain(name), fontsize=10)
    return figure
