"""Comparing runs on the same cases: `afpe-monai compare`."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from afpe_monai.analysis import plots
from afpe_monai.analysis.bootstrap import bootstrap, count_units, finite_or_none
from afpe_monai.analysis.cautions import list_cautions
from afpe_monai.analysis.evaluation import describe_cases, estimate_table
from afpe_monai.analysis.matching import read_runs
from afpe_monai.analysis.metrics import score
from afpe_monai.analysis.report import (
    SYNTHETIC_WARNING,
    PlotSection,
    Section,
    TableSection,
    TextSection,
    check_report_folder,
    write_report,
)
from afpe_monai.analysis.verdict import ALPHA, by_cases, by_folds, holm, judge, over_resamples
from afpe_monai.data.readers.search import Paths, as_paths
from afpe_monai.errors import InputError, unknown_name
from afpe_monai.files import write_json
from afpe_monai.tasks.base import higher_is_better
from afpe_monai.version import __version__
from afpe_monai.versioning import stamp

TESTS = {
    "paired": "Paired bootstrap: each difference is measured against its own spread over the resamples. "
    "This covers the choice of test cases, not the luck of training.",
    "paper": "The paper's t-test, for reproduction only. It counts resamples as if they were new data, "
    "so enough resamples make any difference significant.",
}
OVER_FOLDS = "Each difference is the mean over the folds, with Nadeau and Bengio's corrected t-test."
MAX_DRAWN_PAIRS = 66  # Twelve runs. The table holds any number.


class Pair(NamedTuple):
    """Run `a` minus run `b`. `p` is `p_raw` corrected for the number of pairs."""

    a: str
    b: str
    difference: float
    ci95: tuple[float, float]
    p_raw: float
    p: float

    def to_json(self) -> dict[str, Any]:
        numbers = {name: finite_or_none(getattr(self, name)) for name in ("difference", "p_raw", "p")}
        return self._asdict() | numbers | {"ci95": list(map(finite_or_none, self.ci95))}


def compare(
    files: Paths,
    output: Path | str,
    *,
    metric: str | None = None,
    test: str = "paired",
    resamples: int = 1000,
    seed: int = 0,
) -> str:
    """Write comparison.json and a report into the folder `output`, and return a summary to print.

    Args:
        files: One or more predictions.csv, with the same cases and labels in any order.
        metric: Any key of `score`, or `None` for the task's default.
        test: `paired`, or `paper` for the paper's t-test, which overstates significance.
    """
    if test not in TESTS:
        raise unknown_name("test", test, TESTS)
    files, output = as_paths(files), Path(output)
    check_report_folder(output, "comparison", "comparison.json", "metrics.json")
    runs = read_runs(files)
    first = next(iter(runs.values()))
    metric = first.task.choose_metric(metric)
    estimates = {name: bootstrap(run, resamples=resamples, seed=seed)[metric] for name, run in runs.items()}
    if math.isnan(score(first)[metric]):
        raise InputError(
            f"{metric} is undefined, as the known true values never vary. Choose another metric."
        )

    # Cross-validations on the same folds are judged by those, which also covers the luck of training.
    is_folded = len(first.folds) > 1 and all(run.folds == first.folds for run in runs.values())
    if is_folded:
        folds = first.folds.values()
        scores = {name: [score(run.take(rows))[metric] for rows in folds] for name, run in runs.items()}
        means, differences = by_folds(scores)
    else:
        single = {name: [estimate] for name, estimate in estimates.items()}
        means, differences = by_cases(single, count_units(first), metric)
    verdict = judge(means, differences, metric) if differences else None
    raw = [
        (over_resamples(estimates[a], estimates[b]) if test == "paper" else difference).p
        for (a, b), difference in differences.items()
    ]
    pairs = [
        Pair(*names, each.value, each.ci95, p_raw, p)
        for (names, each), p_raw, p in zip(differences.items(), raw, holm(raw), strict=True)
    ]

    synthetic = any(run.synthetic for run in runs.values())
    facts = {"metric": metric, "test": test, **describe_cases(first.answered(), seed, resamples)}
    cautions = [TESTS[test]] * (test == "paper") + list_cautions(first)
    record = {
        "higher_is_better": higher_is_better(metric),
        "correction": "holm",
        "over": "folds" if is_folded else "cases",
        "warnings": cautions,
        "synthetic": synthetic,
        "versions": {"afpe_monai": __version__},
        "files": {name: str(file) for name, file in zip(runs, files, strict=True)},
        "runs": {name: estimate.to_json() for name, estimate in estimates.items()},
        "pairs": [pair.to_json() for pair in pairs],
        "verdict": verdict and verdict._asdict(),
    }
    write_json(output / "comparison.json", stamp("comparison") | facts | record)

    label = f"{metric} ({'higher' if higher_is_better(metric) else 'lower'} is better)"
    bars = [(name, estimate.value, estimate.ci95) for name, estimate in estimates.items()]
    closing = [verdict.sentence] if verdict else []
    sections: list[Section] = [
        *(TextSection("Verdict", sentence) for sentence in closing),
        estimate_table("runs", f"Runs: {label}", "run", estimates),
        PlotSection(
            "Scores with 95% intervals",
            plots.intervals(bars, label),
            "Runs can differ although these bars overlap, because they share their easy and hard cases.",
        ),
        *_pair_sections(pairs, metric, OVER_FOLDS if is_folded and test != "paper" else TESTS[test]),
    ]
    page = write_report(output, "Comparison", sections, facts=facts, cautions=cautions, synthetic=synthetic)

    blocks = [SYNTHETIC_WARNING] if synthetic else []
    blocks += [f"{each.title}\n{each.to_text()}" for each in sections if isinstance(each, TableSection)]
    grouped = f" in {facts['groups']:,} groups" if facts["groups"] else ""
    footer = [f"{facts['cases']:,} cases{grouped}, {resamples:,} resamples.", *cautions, f"Report: {page}"]
    return "\n\n".join([*blocks, "\n".join(footer), *closing])


def _pair_sections(pairs: Sequence[Pair], metric: str, method: str) -> Iterator[Section]:
    """The table and the plot of paired differences."""
    rows: list[list[Any]] = []
    for a, b, difference, interval, p_raw, p in pairs:
        better = a if (difference > 0) == higher_is_better(metric) else b
        rows.append([a, b, difference, *interval, p_raw, p, better * (p < ALPHA)])
    if pairs:
        columns = ["a", "b", "difference", "95% low", "95% high", "raw p", "p", "better"]
        note = (
            f"{method} Holm's method corrects p for the number of pairs; the intervals are not corrected. "
            f"The better run is named where p < {ALPHA}."
        )
        yield TableSection("pairs", "Differences, a minus b", columns, rows, note)
    if 0 < len(pairs) <= MAX_DRAWN_PAIRS:
        bars = [(f"{pair.a} − {pair.b}", pair.difference, pair.ci95) for pair in pairs]
        significant = [pair.p < ALPHA for pair in pairs]
        figure = plots.intervals(bars, f"Difference in {metric}", highlighted=significant, zero_line=True)
        note = f"Filled blue points have a corrected p below {ALPHA}."
        yield PlotSection("Differences with 95% intervals", figure, note)
