"""Comparing runs on the same cases: `afpe-monai compare`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from afpe_monai.analysis import plots
from afpe_monai.analysis.bootstrap import bootstrap, count_units, finite_or_none
from afpe_monai.analysis.cautions import list_cautions
from afpe_monai.analysis.evaluation import describe_cases, estimate_table
from afpe_monai.analysis.matching import read_runs
from afpe_monai.analysis.metrics import score
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.analysis.report import (
    SYNTHETIC_WARNING,
    PlotSection,
    Section,
    TableSection,
    TextSection,
    check_report_folder,
    write_report,
)
from afpe_monai.analysis.significance import ALPHA, TESTS, Pair, by_cases, by_folds, compare_pairs
from afpe_monai.analysis.verdict import judge
from afpe_monai.data.readers.search import Paths, as_paths
from afpe_monai.errors import InputError, unknown_name
from afpe_monai.files import write_json
from afpe_monai.tasks.base import higher_is_better
from afpe_monai.version import __version__
from afpe_monai.versioning import stamp

OVER_CASES = "This covers the choice of test cases, not the luck of training."
OVER_FOLDS = "Each difference is the mean over the folds, with Nadeau and Bengio's corrected t-test."
MAX_DRAWN_PAIRS = 66  # Twelve runs. The table holds any number.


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
    metric = _choose_metric(metric, first)
    estimates = {name: bootstrap(run, resamples=resamples, seed=seed)[metric] for name, run in runs.items()}
    folds = _fold_scores(runs, metric)
    means, differences = (
        by_folds(folds)
        if folds
        else by_cases({n: [e] for n, e in estimates.items()}, count_units(first), metric)
    )
    pairs = compare_pairs(differences, estimates if test == "paper" else None)
    verdict = judge(means, differences, metric) if pairs else None

    synthetic = any(run.synthetic for run in runs.values())
    facts = {
        "metric": metric,
        "test": test,
        **describe_cases(first.answered()),
        "seed": seed,
        "resamples": resamples,
    }
    write_json(
        output / "comparison.json",
        {
            **stamp("comparison"),
            **facts,
            "higher_is_better": higher_is_better(metric),
            "correction": "holm",
            "over": "folds" if folds else "cases",
            "warnings": list_cautions(first),
            "synthetic": synthetic,
            "versions": {"afpe_monai": __version__},
            "files": {name: str(file) for name, file in zip(runs, files, strict=True)},
            "runs": {name: estimate.to_json() for name, estimate in estimates.items()},
            "pairs": [_pair_to_json(pair) for pair in pairs],
            "verdict": verdict and verdict._asdict(),
        },
    )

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
        *pair_sections(
            pairs,
            metric,
            TESTS[test] if test == "paper" else OVER_FOLDS if folds else f"{TESTS[test]} {OVER_CASES}",
        ),
    ]
    cautions = [*([TESTS[test]] if test == "paper" else []), *list_cautions(first)]
    page = write_report(output, "Comparison", sections, facts=facts, cautions=cautions, synthetic=synthetic)

    blocks = [SYNTHETIC_WARNING] if synthetic else []
    blocks += [f"{each.title}\n{each.to_text()}" for each in sections if isinstance(each, TableSection)]
    grouped = f" in {facts['groups']:,} groups" if facts["groups"] else ""
    footer = [f"{facts['cases']:,} cases{grouped}, {resamples:,} resamples.", *cautions, f"Report: {page}"]
    return "\n\n".join([*blocks, "\n".join(footer), *closing])


def _fold_scores(runs: Mapping[str, Predictions], metric: str) -> dict[str, list[float]]:
    """Cross-validations on the same folds are judged by those, which also covers the luck of training."""
    folds = next(iter(runs.values())).facts.get("fold", [])
    if len(set(folds)) < 2 or any(run.facts.get("fold") != folds for run in runs.values()):
        return {}
    rows = [[row for row, own in enumerate(folds) if own == fold] for fold in dict.fromkeys(folds)]
    return {name: [score(run.take(own))[metric] for own in rows] for name, run in runs.items()}


def pair_sections(pairs: Sequence[Pair], metric: str, method: str) -> list[Section]:
    """The table and the plot of paired differences."""
    if not pairs:
        return []
    sections: list[Section] = [
        TableSection(
            "pairs",
            "Differences, a minus b",
            ["a", "b", "difference", "95% low", "95% high", "raw p", "p", "better"],
            [
                [p.a, p.b, p.difference.value, *p.difference.ci95, p.p_raw, p.p, _better(p, metric)]
                for p in pairs
            ],
            note=f"{method} Holm's method corrects p for the number of pairs; the intervals are not "
            f"corrected. The better run is named where p < {ALPHA}.",
        )
    ]
    if len(pairs) <= MAX_DRAWN_PAIRS:
        figure = plots.intervals(
            [(f"{pair.a} − {pair.b}", pair.difference.value, pair.difference.ci95) for pair in pairs],
            f"Difference in {metric}",
            highlighted=[pair.significant for pair in pairs],
            zero_line=True,
        )
        note = f"Filled blue points have a corrected p below {ALPHA}."
        sections.append(PlotSection("Differences with 95% intervals", figure, note))
    return sections


def _choose_metric(asked: str | None, run: Predictions) -> str:
    metric = run.task.choose_metric(asked)
    if math.isnan(score(run)[metric]):
        raise InputError(
            f"{metric} is undefined, as the known true values never vary. Choose another metric."
        )
    return metric


def _better(pair: Pair, metric: str) -> str:
    if not pair.significant:
        return ""
    return pair.a if (pair.difference.value > 0) == higher_is_better(metric) else pair.b


def _pair_to_json(pair: Pair) -> dict[str, Any]:
    return {
        "a": pair.a,
        "b": pair.b,
        "difference": finite_or_none(pair.difference.value),
        "ci95": [finite_or_none(bound) for bound in pair.difference.ci95],
        "p": finite_or_none(pair.p),
        "p_raw": finite_or_none(pair.p_raw),
    }
