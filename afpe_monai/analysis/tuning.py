"""The report of a search over scales, from the content of its search.json."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from afpe_monai.analysis import search
from afpe_monai.analysis.report import SYNTHETIC_WARNING, PlotSection, Section, TableSection, write_report
from afpe_monai.errors import InputError
from afpe_monai.tasks import find_task

OPTIMISM = "The best of many validation scores is partly luck. Confirm its scales with a study."


def write_search_report(
    record: Mapping[str, Any], folder: Path, box_shapes: Mapping[str, float] | None
) -> str:
    """Write the report into `folder`, and return a summary to print. At least one trial must be complete."""
    metric, axes = record["metric"], list(record["ranges"])
    complete = [
        search.Trial(
            tuple(trial["scales"][axis] for axis in axes),
            {name: math.nan if score is None else score for name, score in trial["scores"].items()},
        )
        for trial in record["trials"]
        if trial["state"] == "complete"
    ]
    landscape = search.search_landscape(complete, metric, {axis: index for index, axis in enumerate(axes)})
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
    trials: Sequence[search.Trial],
    metric: str,
    axes: Sequence[str],
    box_shapes: Mapping[str, float] | None,
) -> None:
    if not (ratios := search.best_ratios(trials, metric)):
        return
    figure = search.ratio_by_class(ratios, metric, f"{axes[0]} scale ÷ {axes[1]} scale of the best trial")
    note = "Each bar rests on the single best run for its class, so it is weak evidence."
    sections.append(PlotSection("Best ratio of each class", figure, note))
    if box_shapes is not None:
        sections.append(
            PlotSection("Best ratio against box shape", search.ratio_against_box_shape(ratios, box_shapes))
        )
