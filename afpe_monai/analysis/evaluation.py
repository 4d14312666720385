"""The files that the evaluation of one run leaves behind."""

import platform
from collections.abc import Mapping, Sequence
from importlib import metadata
from itertools import count, repeat
from pathlib import Path
from typing import Any

import numpy as np

from afpe_monai.analysis import plots
from afpe_monai.analysis.bootstrap import Estimate, Resampler, bootstrap, count_units, finite_or_none
from afpe_monai.analysis.canvas import in_pages
from afpe_monai.analysis.cautions import (
    anonymize,
    case_numbers,
    doubt_the_model,
    left_out,
    list_cautions,
    withheld_reasons,
)
from afpe_monai.analysis.clinical import Findings, add_clinical
from afpe_monai.analysis.contours import Snapshot, contour_sections
from afpe_monai.analysis.decisions import Decisions
from afpe_monai.analysis.metrics import known_truth, scorable_outputs
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.analysis.report import (
    SYNTHETIC_WARNING,
    PlotSection,
    Section,
    TableSection,
    TextSection,
    write_report,
)
from afpe_monai.analysis.subgroups import add_subgroups
from afpe_monai.files import write_json
from afpe_monai.tables import write_table
from afpe_monai.version import __version__
from afpe_monai.versioning import stamp

KEY_FILE = "report_key.csv"


def write_evaluation(
    predictions: Predictions,
    folder: Path,
    context: Mapping[str, Any],
    *,
    seed: int,
    resamples: int = 1000,
    history: Sequence[Mapping[str, float]] = (),
    report: bool = True,
    cautions: Sequence[str] = (),
    sections: Sequence[Section] = (),
    metric: str | None = None,
    decisions: Decisions | None = None,
    subgroups: Mapping[str, Mapping[str, Sequence[int]]] | None = None,
    methods: str = "",
    snapshots: Mapping[str, Snapshot] | None = None,
) -> str:
    """Write predictions.csv, metrics.json and the report into `folder`, and return a summary to print.

    Args:
        context: What was scored, such as the bundle, data and split. It joins the top level of metrics.json.
        seed: Seeds the bootstrap.
        history: One row per epoch, with `epoch` and whatever else should be drawn as a learning curve.
        report: Whether to write the page and its tables.
        cautions: Shown beside those that follow from the predictions themselves. Ids become case numbers.
        sections: Further parts of the report.
        metric: The main one. By default the task's usual one.
        decisions: What made the predictions' `extras`.
        subgroups: For some columns of the manifest, the rows of each subgroup.
        methods: How the model was trained, in sentences.
        snapshots: For a segmentation, a slice of each case by its id. The report shows three.
    """
    predictions.write(folder / "predictions.csv")
    names, withheld = case_numbers(predictions), withheld_reasons(predictions)
    cautions = list(
        dict.fromkeys([*(anonymize(each, names) for each in cautions), *list_cautions(predictions)])
    )
    if report:
        key = zip(count(1), predictions.ids, predictions.groups or repeat(""), strict=False)
        write_table(folder / KEY_FILE, ["case", "id", "group"], key)
        sections = [*contour_sections(predictions, snapshots or {}), *sections]
    kept = {row: place for place, row in enumerate(np.flatnonzero(~predictions.withheld).tolist())}
    subgroups = {
        column: {name: own for name, rows in parts.items() if (own := [kept[r] for r in rows if r in kept])}
        for column, parts in (subgroups or {}).items()
    }
    predictions = predictions.answered()
    resample, metric = Resampler.of(predictions, resamples, seed), predictions.task.choose_metric(metric)
    estimates, findings = bootstrap(predictions, resamples=resamples, seed=seed), Findings()
    _add_folds(findings, predictions, resample, names)
    add_clinical(findings, predictions, resample, decisions or Decisions())
    add_subgroups(findings, predictions, metric, subgroups, resample, names)
    cautions = [*cautions, *doubt_the_model(predictions, estimates, metric)]
    scoring = _describe_scoring(predictions, metric, estimates[metric], resamples)
    methods = " ".join(filter(None, [SYNTHETIC_WARNING * predictions.synthetic, methods, scoring]))
    facts = {name: str(fact) if isinstance(fact, Path) else fact for name, fact in context.items()}
    facts |= {**describe_cases(predictions), "seed": int(seed), "resamples": resamples}
    versions = {"afpe_monai": __version__, "python": platform.python_version()}
    versions |= {package: metadata.version(package) for package in ("monai", "torch", "numpy")}
    record = {
        **stamp("metrics"),
        **facts,
        "synthetic": predictions.synthetic,
        "unknown_labels": int(np.isnan(known_truth(predictions)).sum()),
        "no_prediction": {"cases": withheld.total(), "reasons": dict(withheld)},
        "left_out": left_out(predictions),
        "versions": versions,
    }
    chance = predictions.task.chance(known_truth(predictions)[:, scorable_outputs(predictions)])
    for name, value in chance.items():
        facts[f"prevalence_{name}"] = record[f"prevalence_{name}"] = finite_or_none(value)
    record["metrics"] = {name: estimate.to_json() for name, estimate in estimates.items()}
    write_json(folder / "metrics.json", record | findings.record | {"warnings": cautions, "methods": methods})

    shown = predictions.task.headline
    scores = estimate_table("scores", "Scores", "metric", {name: estimates[name] for name in shown})
    lines = [SYNTHETIC_WARNING] if predictions.synthetic else []
    brief = [[name, estimates[name].value, *estimates[name].ci95] for name in shown]
    lines.append(TableSection("", "", ["metric", "value", "95% low", "95% high"], brief).to_text())
    if "structures" in predictions.task.figures:
        metrics = list(predictions.task.metrics)
        brief = [
            [name, *(estimates[f"{m}_{name}"].value for m in metrics)] for name in predictions.task.outputs
        ]
        lines += ["", TableSection("", "", ["structure", *metrics], brief).to_text(), ""]
    lines += [f"{len(predictions.ids):,} cases, {resamples:,} resamples.", *cautions]
    lines += [
        f"Guessing by prevalence gives an {name.upper()} of {value:.4f}."
        for name, value in chance.items()
        if np.isfinite(value)
    ]
    if report:
        page = write_report(
            folder,
            "Evaluation",
            [
                scores,
                *_detail_sections(predictions, estimates),
                *findings.sections,
                *sections,
                *_history_sections(history),
                TextSection(
                    "Methods", methods, "From what the run recorded. Add how the data were collected."
                ),
            ],
            facts={
                **facts,
                "versions": versions,
                "case numbers": f"see {KEY_FILE}, which names the patients",
            },
            cautions=cautions,
            synthetic=predictions.synthetic,
        )
        lines.append(f"Report: {page}")
    return "\n".join(lines)


def estimate_table(name: str, title: str, key: str, estimates: Mapping[str, Estimate]) -> TableSection:
    """One row for each estimate, under the heading `key`."""
    return TableSection(
        name,
        title,
        [key, "value", "mean", "std", "95% low", "95% high"],
        [[label, each.value, each.mean, each.std, *each.ci95] for label, each in estimates.items()],
        note="The value is the score on all cases. Its mean and deviation come from the bootstrap.",
    )


def describe_cases(predictions: Predictions) -> dict[str, Any]:
    return {
        "task": predictions.task.kind,
        "cases": len(predictions.ids),
        "groups": count_units(predictions) if predictions.groups else None,
    }


def _add_folds(
    findings: Findings, predictions: Predictions, resample: Resampler, case_names: Mapping[str, str]
) -> None:
    names = np.array(predictions.facts.get("fold", ()))
    rows = {}
    for name in dict.fromkeys(names.tolist()):
        fold = predictions.take(np.flatnonzero(names == name).tolist())
        scores = bootstrap(fold, resamples=resample.resamples, seed=resample.seed)
        label = case_names[name] if name in (fold.ids[0], *(fold.groups or ())[:1]) else name
        rows[label] = {"cases": len(fold.ids)} | {metric: scores[metric] for metric in fold.task.headline}
    findings.add_table("folds", "Scores by fold", "fold", rows, "The scores above pool all folds.")


def _describe_scoring(predictions: Predictions, metric: str, estimate: Estimate, resamples: int) -> str:
    cases, units = len(predictions.ids), count_units(predictions)
    if not np.isfinite(estimate.value):
        return ""
    groups = predictions.groups or [""]
    patients = f" of {units:,} patients" * all(groups)
    unit = (
        "patients" if all(groups) else "patients, or cases where none was known" if any(groups) else "cases"
    )
    low, high = estimate.ci95
    if np.isnan(low):
        return f"On {cases:,} cases{patients}, the {metric} was {estimate.value:.3g}."
    method = (
        "Wilson's for shares and average precision, and otherwise " * predictions.task.gives_probabilities
    )
    limits = ", and exact for limits of agreement" * (not predictions.task.gives_probabilities)
    return (
        f"On {cases:,} cases{patients}, the {metric} was {estimate.value:.3g} (95% interval {low:.3g} to "
        f"{high:.3g}). Intervals count {unit}. They are {method}Student's from {resamples:,} bootstrap "
        f"resamples, on a logit or log scale for bounded scores{limits}."
    )


def _detail_sections(predictions: Predictions, estimates: Mapping[str, Estimate]) -> list[Section]:
    if not np.isfinite(predictions.predicted).all():
        return []
    figures = predictions.task.figures
    sections: list[Section] = [_class_table(predictions, estimates)] if "classes" in figures else []
    if "structures" in figures:
        sections.append(_structure_table(predictions, estimates))
    if "scatter" in figures:
        note = "The dashed line is a perfect prediction."
        for outputs in in_pages(range(len(predictions.task.outputs))):
            sections.append(
                PlotSection(
                    "Predicted against true", plots.predicted_against_true(predictions, outputs), note
                )
            )
    if "confusion" in figures and not np.isnan(known_truth(predictions)).any(axis=1).all():
        note = "Numbers of cases, shaded by their share of the true class."
        sections.append(PlotSection("Confusion matrix", plots.confusion(predictions), note))
    for name, title in (("roc", "ROC curves"), ("precision-recall", "Precision-recall curves")):
        for outputs in (
            in_pages(np.flatnonzero(scorable_outputs(predictions)).tolist()) if name in figures else ()
        ):
            note = "Each class against the rest. The dashed line is chance."
            sections.append(PlotSection(title, plots.class_curves(predictions, name == "roc", outputs), note))
    return sections


def _class_table(predictions: Predictions, estimates: Mapping[str, Estimate]) -> TableSection:
    metrics = [name for name in predictions.task.metrics if name not in predictions.task.overall_metrics]
    columns = ["class", "positives", "negatives"]
    for metric in metrics:
        columns += [metric, f"{metric} low", f"{metric} high"]
    rows = []
    for name, true in zip(predictions.task.outputs, known_truth(predictions).T, strict=True):
        row: list[Any] = [name, int((true == 1).sum()), int((true == 0).sum())]
        for metric in metrics:
            estimate = estimates[f"{metric}_{name}"]
            row += [estimate.value, *estimate.ci95]
        rows.append(row)
    return TableSection("classes", "Scores by class", columns, rows, "Low and high bound the 95% interval.")


def _structure_table(predictions: Predictions, estimates: Mapping[str, Estimate]) -> TableSection:
    task, has = predictions.task, known_truth(predictions) > 0
    columns = [f"{metric}{bound}" for metric in task.metrics for bound in ("", " low", " high")]
    rows = []
    for name, present, found in zip(task.outputs, has.T, predictions.predicted.T > 0, strict=True):
        row: list[Any] = [
            name,
            *(int(cases.sum()) for cases in (present, present & ~found, found & ~present)),
        ]
        for metric in task.metrics:
            row += [estimates[f"{metric}_{name}"].value, *estimates[f"{metric}_{name}"].ci95]
        rows.append(row)
    note = (
        "Low and high bound the 95% interval, and mae is the error of the size. A missed or a false one "
        "has Dice 0, and the scan's diagonal as HD95. One that is rightly absent is left out."
    )
    return TableSection(
        "structures", "Scores by structure", ["structure", "cases", "missed", "false", *columns], rows, note
    )


def _history_sections(history: Sequence[Mapping[str, float]]) -> list[Section]:
    if not any(key != "epoch" for row in history for key in row):
        return []
    return [PlotSection("Learning curves", plots.learning_curves(history))]
