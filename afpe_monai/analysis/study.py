"""The tables and the report of a study, from the content of its study.json."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from afpe_monai.analysis.bootstrap import bootstrap, count_patients
from afpe_monai.analysis.comparison import Verdict, judge_folds, judge_runs, read_runs
from afpe_monai.analysis.report import (
    BLUE,
    GREY,
    PAGE_WIDTH,
    SYNTHETIC_WARNING,
    PlotSection,
    Section,
    TableSection,
    TextSection,
    new_panels,
    plain,
    write_report,
)
from afpe_monai.errors import InputError
from afpe_monai.tasks.base import higher_is_better

Record = Mapping[str, Any]

SPREADS = (
    "Over seeds: the standard deviation between runs that differ only in their seed. Over cases: a run's "
    "bootstrap deviation over the test cases, averaged over the seeds."
)
FOLDED = (
    "Each run is scored on its own fold. Over cases: its bootstrap deviation there, averaged over the runs."
)


@dataclass(frozen=True)
class Entry:
    """The finished runs of one variant under one condition. They differ only in seed and fold."""

    variant: str
    dataset: str | None
    anisotropy: int | None
    runs: Sequence[Record]

    @property
    def condition(self) -> str:
        return ", ".join(
            filter(None, [self.dataset, f"anisotropy {self.anisotropy}" if self.anisotropy else ""])
        )

    def scores(self, metric: str, key: str = "value") -> list[float]:
        scores = [run["metrics"][metric][key] if metric in run["metrics"] else None for run in self.runs]
        return [math.nan if score is None else score for score in scores]

    def in_fold(self, fold: int) -> "Entry":
        return replace(self, runs=[run for run in self.runs if run["fold"] == fold])

    def mean(self, metric: str) -> float:
        return statistics.fmean(self.scores(metric) or [math.nan])

    def over_seeds(self, metric: str) -> float:
        defined = len(self.runs) > 1 and math.isfinite(self.mean(metric))
        return statistics.stdev(self.scores(metric)) if defined else math.nan

    def over_cases(self, metric: str) -> float:
        return statistics.fmean(self.scores(metric, "std") or [math.nan])


def list_entries(record: Record) -> list[Entry]:
    """An entry for each condition and variant, whether or not any of its runs has finished."""
    finished: dict[tuple[str, str | None, int | None], list[Record]] = defaultdict(list)
    for run in record["runs"].values():
        finished[run["variant"], run["dataset"], run["anisotropy"]] += [run] if "metrics" in run else []
    variants = list(record["variants"])
    return sorted(
        (Entry(*cell, runs) for cell, runs in finished.items()),
        key=lambda entry: (entry.dataset or "", entry.anisotropy or 0, variants.index(entry.variant)),
    )


def judge_study(record: Record, runs: Path) -> list[dict[str, Any]]:
    """A verdict for each condition under which two or more variants have finished."""
    metric, verdicts = record["metric"], []
    for condition, group in groupby(list_entries(record), lambda entry: entry.condition):
        if len(entries := [entry for entry in group if entry.runs]) < 2:
            continue
        if "folds" in record:
            folds = range(1 + max(run["fold"] for entry in entries for run in entry.runs))
            scores = {
                entry.variant: [entry.in_fold(fold).mean(metric) for fold in folds] for entry in entries
            }
            verdict = judge_folds(scores, metric)
        else:
            verdict = _judge_seeds(record, entries, runs)
        verdicts.append({"condition": condition, **verdict._asdict()})
    return verdicts


def _judge_seeds(record: Record, entries: Sequence[Entry], runs: Path) -> Verdict:
    metric = record["metric"]
    names = {id(run): run.get("same_as", name) for name, run in record["runs"].items()}
    files = {
        entry.variant: [runs / names[id(run)] / "test" / "predictions.csv" for run in entry.runs]
        for entry in entries
    }
    distinct = list(dict.fromkeys(file for own in files.values() for file in own))
    try:
        read = dict(zip(distinct, read_runs(distinct).values(), strict=True))
        estimates = {
            file: bootstrap(run, resamples=record["resamples"])[metric] for file, run in read.items()
        }
    except (InputError, KeyError):  # The last, for the metric of a task from outside the package.
        return Verdict(
            "There is no verdict, since the runs' predictions.csv cannot be compared. Try `compare`."
        )
    units = count_patients(read[distinct[0]])
    return judge_runs({name: [estimates[file] for file in own] for name, own in files.items()}, units, metric)


def write_study_report(record: Record, folder: Path) -> str:
    """Write the report into `folder`, and return a summary to print."""
    entries, metric = list_entries(record), record["metric"]
    finished = {name: run for name, run in record["runs"].items() if "metrics" in run}
    others = dict.fromkeys(name for run in finished.values() for name in run["metrics"] if name != metric)
    table = _score_table(entries, metric)
    verdicts = [
        ": ".join(filter(None, [each["condition"], each["sentence"]])) for each in record.get("verdicts", ())
    ]
    sections: list[Section] = [*(TextSection("Verdict", verdict) for verdict in verdicts), table]
    if finished:
        note = "A point for each run. The grey bar is their mean, plus and minus the deviation over cases."
        sections.append(PlotSection("Runs and test cases", spread_plot(entries, metric), note))
        sections += [_run_table(finished, metric), *(_score_table(entries, name) for name in others)]
    cautions = list(record.get("caveats", ()))
    if missing := len(record["runs"]) - len(finished):
        cautions.append(f"{missing} of {len(record['runs'])} runs have not finished, and are left out.")
    if any(len(entry.runs) == 1 for entry in entries):
        cautions.append("With one seed, a difference may be the luck of training.")
    facts = {
        name: record.get(name) or None
        for name in ("bundle", "overlays", "settings", "folds", "resamples", "versions")
    }
    facts["data"] = sorted({run["data"] for run in finished.values()}) or None
    page = write_report(
        folder, "Study", sections, facts=facts, cautions=cautions, synthetic=record["synthetic"]
    )
    banner = [SYNTHETIC_WARNING] if record["synthetic"] else []
    return "\n".join([*banner, table.title, table.to_text(), *cautions, f"Report: {page}", *verdicts])


def spread_plot(entries: Sequence[Entry], metric: str) -> Figure:
    """A panel for each condition, with a row for each variant."""
    variants = list(dict.fromkeys(entry.variant for entry in entries))
    conditions = [(title, list(group)) for title, group in groupby(entries, lambda entry: entry.condition)]
    columns = 3 if len(conditions) % 3 == 0 else 2
    size = (PAGE_WIDTH / min(columns, len(conditions) + 0.5), 1.2 + 0.3 * len(variants))
    figure, panels = new_panels(len(conditions), columns=columns, size=size)
    for index, (panel, (title, group)) in enumerate(zip(panels, conditions, strict=True)):
        for entry in group:
            row, mean, spread = variants.index(entry.variant), entry.mean(metric), entry.over_cases(metric)
            ends = [mean - spread, mean + spread]
            panel.plot(ends, [row, row], color=GREY, alpha=0.45, linewidth=7, solid_capstyle="butt")
            panel.plot(entry.scores(metric), [row] * len(entry.runs), "o", color=BLUE, markersize=4)
        panel.set_yticks(range(len(variants)), [plain(name) for name in variants])
        panel.tick_params(labelleft=index % columns == 0)
        panel.set(ylim=(len(variants) - 0.4, -0.6), xlabel=plain(f"Test {metric}"))
        panel.set_title(plain(title, 40), fontsize=10)
        panel.xaxis.set_major_locator(MaxNLocator(4))
        panel.grid(axis="y", color="#e1e5ea")
    return figure


def _score_table(entries: Sequence[Entry], metric: str) -> TableSection:
    keys = [
        key for key in ("dataset", "anisotropy", "variant") if any(getattr(each, key) for each in entries)
    ]
    rows = [
        [
            *(getattr(each, key) for key in keys),
            len(each.runs),
            each.mean(metric),
            each.over_seeds(metric),
            each.over_cases(metric),
        ]
        for each in entries
    ]
    # A user's output names, as in r2_NAME, may hold anything.
    name = "".join(character if character.isalnum() else "_" for character in metric)
    title = f"Test {metric} ({'higher' if higher_is_better(metric) else 'lower'} is better)"
    is_folded = any("fold" in run for each in entries for run in each.runs)
    unit, note = ("runs", FOLDED) if is_folded else ("seeds", SPREADS)
    return TableSection(name, title, [*keys, unit, "mean", f"std over {unit}", "std over cases"], rows, note)


def _run_table(runs: Mapping[str, Record], metric: str) -> TableSection:
    rows = [
        [
            name,
            run["best_epoch"],
            run["validation"].get(f"val_{metric}"),
            run["metrics"][metric]["value"],
            *run["metrics"][metric]["ci95"],
            round(run["seconds"]),
            _remark(run),
        ]
        for name, run in sorted(runs.items())
    ]
    columns = ["run", "epoch", "validation", "test", "95% low", "95% high", "seconds", "remark"]
    note = "The epoch was chosen on validation. To choose among variants, use that column too."
    return TableSection("runs", f"Runs: {metric}", columns, rows, note)


def _remark(run: Record) -> str:
    remarks = [f"same as {run['same_as']}"] if "same_as" in run else []
    if "learned_scales" in run:
        remarks.append("learned scales " + ", ".join(f"{scale:.3g}" for scale in run["learned_scales"]))
    return "; ".join(remarks)
