"""The tables of a study, from the content of its study.json."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from afpe_monai.analysis.report import SYNTHETIC_WARNING, TableSection, write_report

SPREADS = (
    "Over seeds: the standard deviation between runs that differ only in their seed. Over cases: a run's "
    "bootstrap deviation over the test cases, averaged over the seeds."
)


@dataclass(frozen=True)
class Entry:
    """One variant's test scores under one condition, with a value and a bootstrap deviation per seed."""

    variant: str
    dataset: str | None
    anisotropy: int | None
    values: list[float]
    deviations: list[float]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values) if self.values else math.nan

    @property
    def over_seeds(self) -> float:
        defined = len(self.values) > 1 and math.isfinite(self.mean)
        return statistics.stdev(self.values) if defined else math.nan

    @property
    def over_cases(self) -> float:
        return statistics.fmean(self.deviations) if self.deviations else math.nan


def summarize(record: Mapping[str, Any], metric: str) -> list[Entry]:
    """An entry for each variant and condition, whether or not any of its runs has finished."""
    scores: dict[tuple, list] = defaultdict(list)
    for run in record["runs"].values():
        finished = [run["metrics"][metric]] if metric in run.get("metrics", {}) else []
        scores[run["variant"], run["dataset"], run["anisotropy"]] += finished
    entries = [
        Entry(
            *cell,
            *([math.nan if each[key] is None else each[key] for each in runs] for key in ("value", "std")),
        )
        for cell, runs in scores.items()
    ]
    variants = list(record["variants"])
    return sorted(entries, key=lambda e: (e.dataset or "", e.anisotropy or 0, variants.index(e.variant)))


def write_study_report(record: Mapping[str, Any], folder: Path) -> str:
    """Write the report into `folder`, and return a summary to print."""
    metric = record["metric"]
    table = TableSection(
        "scores",
        f"Test {metric}",
        ["variant", "dataset", "anisotropy", "seeds", "mean", "std over seeds", "std over cases"],
        [
            [e.variant, e.dataset, e.anisotropy, len(e.values), e.mean, e.over_seeds, e.over_cases]
            for e in summarize(record, metric)
        ],
        SPREADS,
    )
    page = write_report(folder, "Study", [table], synthetic=record["synthetic"])
    return "\n".join(
        [*([SYNTHETIC_WARNING] if record["synthetic"] else []), table.to_text(), f"Report: {page}"]
    )
