"""What a search over scales found: its report, and the paper's Figures 2 and 3."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator
from scipy import stats

from afpe_monai.analysis.report import (
    BLUE,
    GREY,
    ORANGE,
    PAGE_WIDTH,
    SYNTHETIC_WARNING,
    PlotSection,
    Section,
    TableSection,
    new_panels,
    plain,
    write_report,
)
from afpe_monai.errors import InputError
from afpe_monai.tables import name_key, read_table
from afpe_monai.tasks import find_task
from afpe_monai.tasks.base import higher_is_better

RATIO_LABEL = "Row scale ÷ column scale of the best trial"
OPTIMISM = "The best of many validation scores is partly luck. Confirm its scales with a study."


@dataclass(frozen=True)
class Trial:
    """One scale for each axis, and the validation scores that they gave, named as `score` names them."""

    scales: tuple[float, ...]
    scores: Mapping[str, float]


@dataclass(frozen=True)
class BestRatio:
    """A class's best score in a search, and the first scale over the second in the trial that gave it."""

    name: str
    ratio: float
    score: float


def best_ratios(trials: Sequence[Trial], metric: str) -> list[BestRatio]:
    """For each class with scores `METRIC_CLASS` (higher is better), by rising ratio.

    Trials that tie for best give their geometric mean. A class on which all trials tie is left out.
    """
    found = []
    for key in dict.fromkeys(key for trial in trials for key in trial.scores if key.startswith(f"{metric}_")):
        scored = _scored(trials, key)
        if len(scores := {trial.scores[key] for trial in scored}) > 1:
            best = max(scores)
            ratios = [trial.scales[0] / trial.scales[1] for trial in scored if trial.scores[key] == best]
            found.append(BestRatio(key.removeprefix(f"{metric}_"), statistics.geometric_mean(ratios), best))
    return sorted(found, key=lambda best: best.ratio)


def read_box_shapes(path: Path | str) -> dict[str, float]:
    """Each finding's median box height over width, from NIH's BBox_List_2017.csv."""
    table = read_table(Path(path), ["Finding Label"])
    # NIH's header is `Bbox [x,y,w,h]` without quotes, so it falls apart at the commas.
    finding, width, height = table.column("Finding Label"), table.column("w"), table.column("h]", "h")
    shapes = defaultdict(list)
    for row in table.rows:
        across, down = table.number(row, width), table.number(row, height)
        if not (across > 0 and down > 0):
            raise InputError(f"{table.where(row)}: a box needs a width and a height above 0.")
        # The label tables spell this finding differently.
        shapes[row[finding].replace("Infiltrate", "Infiltration")].append(down / across)
    return {name: statistics.median(values) for name, values in shapes.items()}


def ratio_by_class(ratios: Sequence[BestRatio], metric: str, label: str = RATIO_LABEL) -> Figure:
    """Figure 2, left: each class's best ratio, with its score beside its name."""
    figure, (panel,) = new_panels(1, columns=1, size=(7.0, 1.1 + 0.24 * len(ratios)))
    exponents = np.log2([best.ratio for best in ratios])
    panel.barh(range(len(ratios)), exponents, 0.65, color=[BLUE if x < 0 else ORANGE for x in exponents])
    panel.axvline(0, color=GREY, linewidth=1)
    panel.set_yticks(range(len(ratios)), [f"{plain(best.name, 40)} ({best.score:.3f})" for best in ratios])
    panel.set(xlabel=label, ylabel=f"Class (best {plain(metric)})", ylim=(len(ratios) - 0.4, -0.6))
    _show_powers_of_two(panel.xaxis)
    return figure


def ratio_against_box_shape(ratios: Sequence[BestRatio], shapes: Mapping[str, float]) -> Figure:
    """Figure 2, right: best ratio against box shape, and the least-squares line through their logarithms."""
    shape_of = {name_key(name): shape for name, shape in shapes.items()}
    boxed = [best for best in ratios if name_key(best.name) in shape_of]
    x, y = np.log2([shape_of[name_key(best.name)] for best in boxed]), np.log2([best.ratio for best in boxed])
    if len(set(x)) < 3:
        raise InputError(f"A fit needs three classes with boxes. Boxes are known for: {', '.join(shapes)}.")

    figure, (panel,) = new_panels(1, columns=1, size=(5.6, 4.4))
    fit = stats.linregress(x, y)
    panel.plot(np.sort(x), fit.intercept + fit.slope * np.sort(x), color=ORANGE)
    panel.scatter(x, y, color=BLUE, zorder=3)
    for best, point in zip(boxed, zip(x, y, strict=True), strict=True):
        panel.annotate(plain(best.name), point, (0, 6), textcoords="offset points", ha="center", fontsize=8)
    panel.margins(0.14)
    panel.set_title(f"R² = {fit.rvalue**2:.2f}, p = {fit.pvalue:.2g}, {len(boxed)} classes", fontsize=10)
    panel.set(xlabel="Median box height ÷ width", ylabel=RATIO_LABEL)
    _show_powers_of_two(panel.xaxis)
    _show_powers_of_two(panel.yaxis)
    return figure


def search_landscape(trials: Sequence[Trial], metric: str, axes: Mapping[str, int]) -> Figure:
    """Figure 3: the score of every trial over each pair of searched scales, with the best one ringed.

    Args:
        axes: The name of each searched scale and its index in `Trial.scales`. Tied axes are named once.
    """
    trials = _scored(trials, metric)
    if not trials:
        raise InputError(f"No trial has a score for {metric}, so there is nothing to draw.")
    scores = np.array([trial.scores[metric] for trial in trials])
    higher = higher_is_better(metric)
    best = scores.argmax() if higher else scores.argmin()
    series = [(f"{name} scale", [trial.scales[axis] for trial in trials]) for name, axis in axes.items()]
    views = list(combinations(series, 2)) or [(series[0], (metric, scores.tolist()))]

    size = (5.6, 4.4) if len(views) == 1 else (PAGE_WIDTH / 3, 3.0)
    figure, panels = new_panels(len(views), columns=3, size=size)
    for panel, ((x_name, x), (y_name, y)) in zip(panels, views, strict=True):
        colours = "viridis" if higher else "viridis_r"
        points = panel.scatter(x, y, 90, scores, cmap=colours, edgecolors="white", linewidths=0.7)
        panel.scatter(x[best], y[best], 260, facecolors="none", edgecolors=ORANGE, linewidths=2)
        panel.set(xlabel=plain(x_name), ylabel=plain(y_name))
    figure.colorbar(points, ax=panels, label=plain(f"Validation {metric}"))
    where = ", ".join(f"{name} {trials[best].scales[axis]:.3g}" for name, axis in axes.items())
    figure.suptitle(plain(f"Best of {len(trials)} trials: {scores[best]:.3f} at {where}", 70), fontsize=10)
    return figure


def _scored(trials: Sequence[Trial], key: str) -> list[Trial]:
    return [trial for trial in trials if math.isfinite(trial.scores.get(key, math.nan))]


def _show_powers_of_two(axis: Axis) -> None:
    """Label an axis of base-2 logarithms with the ratios themselves."""
    axis.set_major_locator(MaxNLocator(8, steps=[1, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda exponent, _: f"{2**exponent:.3g}"))


def write_search_report(
    record: Mapping[str, Any], folder: Path, box_shapes: Mapping[str, float] | None
) -> str:
    """Write the report into `folder`, and return a summary to print. At least one trial must be complete."""
    metric, axes = record["metric"], list(record["ranges"])
    complete = [
        Trial(
            tuple(trial["scales"][axis] for axis in axes),
            {name: math.nan if score is None else score for name, score in trial["scores"].items()},
        )
        for trial in record["trials"]
        if trial["state"] == "complete"
    ]
    landscape = search_landscape(complete, metric, {axis: index for index, axis in enumerate(axes)})
    best = next(trial for trial in record["trials"] if trial["number"] == record["best"])
    winner = _trial_table("best", "Best trial", [best], record, [metric])
    sections: list[Section] = [winner, PlotSection("Search landscape", landscape, "Complete trials only.")]
    cautions = [*record.get("caveats", ()), OPTIMISM]
    if len(axes) > 1:
        try:
            _add_ratios(sections, complete, next(iter(find_task(record["task"]).metrics)), axes, box_shapes)
        except InputError as error:
            cautions.append(f"No plot against box shape. {error}")
    sections.append(_trial_table("trials", "Trials", record["trials"], record, [metric]))
    if others := [name for name in best["scores"] if name != metric]:
        scored = [trial for trial in record["trials"] if "scores" in trial]
        sections.append(_trial_table("scores", "Further validation scores", scored, record, others))

    states = ", ".join(f"{n} {state}" for state, n in Counter(t["state"] for t in record["trials"]).items())
    facts = {name: record[name] or None for name in ("bundle", "overlays", "settings", "data", "sampler")}
    facts["ranges"] = {axis: "{:.3g} to {:.3g}".format(*ends) for axis, ends in record["ranges"].items()}
    facts["trials"] = states
    page = write_report(
        folder, "Scale search", sections, facts=facts, cautions=cautions, synthetic=record["synthetic"]
    )
    banner = [SYNTHETIC_WARNING] if record["synthetic"] else []
    return "\n".join(
        [*banner, f"Trials: {states}. The best:", winner.to_text(), *cautions, f"Report: {page}"]
    )


def _trial_table(
    name: str,
    title: str,
    trials: Sequence[Mapping[str, Any]],
    record: Mapping[str, Any],
    metrics: Sequence[str],
) -> TableSection:
    axes = list(record["ranges"])
    rows = [
        [
            trial["number"],
            trial["state"],
            *(trial.get("scales", {}).get(axis) for axis in axes),
            *(trial.get("scores", {}).get(metric) for metric in metrics),
        ]
        for trial in trials
    ]
    columns = ["trial", "state", *(f"{axis} scale" for axis in axes), *metrics]
    return TableSection(name, title, columns, rows, "Scores are on the validation split.")


def _add_ratios(
    sections: list[Section],
    trials: Sequence[Trial],
    metric: str,
    axes: Sequence[str],
    box_shapes: Mapping[str, float] | None,
) -> None:
    if not (ratios := best_ratios(trials, metric)):
        return
    figure = ratio_by_class(ratios, metric, f"{axes[0]} scale ÷ {axes[1]} scale of the best trial")
    note = "Each bar rests on the single best run for its class, so it is weak evidence."
    sections.append(PlotSection("Best ratio of each class", figure, note))
    if box_shapes is not None:
        sections.append(
            PlotSection("Best ratio against box shape", ratio_against_box_shape(ratios, box_shapes))
        )
