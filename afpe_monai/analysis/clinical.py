"""What a clinical reader asks beyond the main scores: calibration, operating points and agreement."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from afpe_monai.analysis import clinical_plots
from afpe_monai.analysis.bootstrap import Estimate, Resampler
from afpe_monai.analysis.canvas import in_pages
from afpe_monai.analysis.decisions import COVERAGE, Decisions
from afpe_monai.analysis.intervals import limit_interval, student_interval
from afpe_monai.analysis.metrics import known_truth, scorable_outputs
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.analysis.report import PlotSection, Section, TableSection
from afpe_monai.tasks import Multiclass
from afpe_monai.tasks.scorers import Scorer, divide

BINS = 10
NORMAL_95 = 1.96
BOUNDS = "Low and high bound the 95% interval."


@dataclass
class Findings:
    """Further entries of metrics.json, and the parts of the report that show them."""

    record: dict[str, Any] = field(default_factory=dict)
    sections: list[Section] = field(default_factory=list)

    def add_table(
        self, name: str, title: str, key: str, rows: Mapping[str, Mapping[str, Any]], note: str
    ) -> None:
        """A row holds plain values and estimates, by column."""
        if not rows:
            return
        flat = [dict(cell for item in row.items() for cell in _cells(*item)) for row in rows.values()]
        columns = list(dict.fromkeys(column for row in flat for column in row))
        cells = [[label, *map(row.get, columns)] for label, row in zip(rows, flat, strict=True)]
        self.sections.append(TableSection(name, title, [key, *columns], cells, f"{note} {BOUNDS}"))
        self.record[name] = {
            label: {
                column: each.to_json() if isinstance(each, Estimate) else each for column, each in row.items()
            }
            for label, row in rows.items()
        }


def _cells(column: str, value: Any) -> list[tuple[str, Any]]:
    name = column.replace("_", " ")
    if not isinstance(value, Estimate):
        return [(name, value)]
    return [(name, value.value), (f"{name} low", value.ci95[0]), (f"{name} high", value.ci95[1])]


def add_clinical(
    findings: Findings, predictions: Predictions, resample: Resampler, chosen: Decisions
) -> None:
    if not (np.isfinite(predictions.predicted).all() and scorable_outputs(predictions).any()):
        return
    if predictions.task.gives_probabilities:
        _add_calibration(findings, predictions, resample, chosen)
        _add_operating_points(findings, predictions, resample, chosen)
    else:
        _add_agreement(findings, predictions, resample)


def _add_calibration(findings: Findings, cases: Predictions, resample: Resampler, chosen: Decisions) -> None:
    stages = {"after": cases.predicted} if "uncalibrated" in cases.extras else {}
    stages = {"before": cases.extras.get("uncalibrated", cases.predicted), **stages}
    rows: dict[str, dict[str, Any]] = {
        stage: calibration(cases, values, resample) for stage, values in stages.items()
    }
    if "after" in rows and chosen.thresholds:
        rows["before"]["temperature"], rows["after"]["temperature"] = 1.0, chosen.calibration_temperature
    note = (
        "Before and after the temperature that was fitted on validation, if any. brier is the mean squared "
        f"error of the probabilities, and ece their mean distance from the observed rate in {BINS} bins."
    )
    findings.add_table("calibration", "Calibration", "stage", rows, note)
    curves = {stage: _claims(cases, values)[1:] for stage, values in stages.items()}
    claim = "the likeliest class" if isinstance(cases.task, Multiclass) else "each finding"
    note = f"The probability of {claim} against how often it is true. A point's area shows its count."
    findings.sections.append(PlotSection("Reliability", clinical_plots.reliability(curves, BINS), note))


def calibration_scorer(cases: Predictions, probabilities: np.ndarray) -> Scorer:
    """The Brier score as scikit-learn has it, and the expected calibration error."""
    rows, stated, happened = _claims(cases, probabilities)
    count, bins = len(cases.ids), np.minimum((stated * BINS).astype(int), BINS - 1)
    gaps = np.zeros((BINS, count))
    np.add.at(gaps, (bins, rows), stated - happened)
    squares = (stated - happened) ** 2
    if isinstance(cases.task, Multiclass):
        squares = ((probabilities - known_truth(cases))[rows] ** 2).sum(axis=1)
        squares /= 2 if probabilities.shape[1] == 2 else 1
    claims, errors = np.bincount(rows, minlength=count), np.bincount(rows, squares, minlength=count)
    return lambda weights: {
        "brier": divide(errors @ weights, claims @ weights),
        "ece": divide(np.abs(gaps @ weights).sum(axis=0), claims @ weights),
    }


def _claims(cases: Predictions, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row of each probability that can be checked, that probability, and whether it came true."""
    true = known_truth(cases)
    if isinstance(cases.task, Multiclass):
        rows = np.flatnonzero(~np.isnan(true).any(axis=1))
        columns = probabilities[rows].argmax(axis=1)
    else:
        rows, columns = np.nonzero(~np.isnan(true) & ~np.isin(cases.task.outputs, cases.unlearned))
    return rows, probabilities[rows, columns].astype(float), true[rows, columns]


def _add_operating_points(
    findings: Findings, cases: Predictions, resample: Resampler, chosen: Decisions
) -> None:
    rows = {}
    for index, called in enumerate(cases.extras.get("positive", np.empty((0, 0))).T):
        true = known_truth(cases)[:, index]
        if np.isnan(called).all():
            continue
        right = np.where(np.isnan(true) | np.isnan(called), np.nan, true == called)
        among = {"sensitivity": true == 1, "specificity": true == 0, "ppv": called == 1, "npv": called == 0}
        shares = {name: resample.share(np.where(some, right, np.nan)) for name, some in among.items()}
        threshold = {"threshold": chosen.thresholds[index]} if chosen.thresholds else {}
        rows[cases.task.outputs[index]] = threshold | shares
    rule = f"for a sensitivity of {chosen.sensitivity:g}" if chosen.sensitivity else "by Youden's index"
    note = (
        f"Each class against the rest, at a threshold that was chosen on validation {rule}. The predictive "
        "values ppv and npv hold only where the class is as common as here."
    )
    findings.add_table("operating_points", "Operating points", "class", rows, note)


def calibration(cases: Predictions, probabilities: np.ndarray, resample: Resampler) -> dict[str, Any]:
    """The calibration error gets no interval: on few cases it is too high, and so are its resamples."""
    found = resample(calibration_scorer(cases, probabilities))
    brier, patients = found["brier"], resample.patients(~np.isnan(known_truth(cases)).all(axis=1))
    return found | {"brier": replace(brier, ci95=student_interval(brier.value, brier.std, patients, "log"))}


def agreement(errors: np.ndarray, resample: Resampler) -> dict[str, Any]:
    found, patients = resample(agreement_scorer(errors)), resample.patients(~np.isnan(errors))
    bias = found["bias"]
    deviation = (found["upper_limit"].value - bias.value) / NORMAL_95
    intervals = {
        "bias": student_interval(bias.value, bias.std, patients, "linear"),
        "lower_limit": limit_interval(bias.value, deviation, patients, -1),
        "upper_limit": limit_interval(bias.value, deviation, patients, 1),
    }
    return {name: replace(each, ci95=intervals[name]) for name, each in found.items()}


def _add_agreement(findings: Findings, cases: Predictions, resample: Resampler) -> None:
    rows, true = {}, known_truth(cases)
    for index in np.flatnonzero(scorable_outputs(cases)):
        own = true[:, index]
        row = agreement(cases.predicted[:, index] - own, resample)
        if "low" in cases.extras and np.isfinite(cases.extras["low"][:, index]).any():
            low, high = cases.extras["low"][:, index], cases.extras["high"][:, index]
            row["margin"] = float(np.nanmean(high - cases.predicted[:, index]))
            covered = np.where(np.isnan(own) | np.isnan(low), np.nan, (low <= own) & (own <= high))
            row["coverage"] = resample.share(covered)
        rows[cases.task.columns[index]] = row
    note = (
        "Bland and Altman's bias, predicted minus true, and their limits of agreement. A prediction plus and "
        f"minus the margin, which comes from validation, should hold {COVERAGE:.0%} of the true values; "
        "coverage is the share that it holds here. It holds for scans like those of validation, and takes "
        "nine patients there."
    )
    findings.add_table("agreement", "Agreement", "output", rows, note)
    lines = {
        name: [row[key].value for key in ("bias", "lower_limit", "upper_limit")] for name, row in rows.items()
    }
    note = "The lines are the bias and the limits of agreement."
    for names in in_pages(list(lines)):
        figure = clinical_plots.bland_altman(cases, {name: lines[name] for name in names})
        findings.sections.append(PlotSection("Bland–Altman", figure, note))


def agreement_scorer(errors: np.ndarray) -> Scorer:
    centre = float(np.nanmean(errors))
    terms = np.nan_to_num([~np.isnan(errors), errors - centre, (errors - centre) ** 2])

    def scorer(weights: np.ndarray) -> dict[str, np.ndarray]:
        count, total, squares = terms @ weights
        bias = centre + divide(total, count)
        reach = NORMAL_95 * np.sqrt(divide(squares - divide(total**2, count), count - 1).clip(0))
        return {"bias": bias, "lower_limit": bias - reach, "upper_limit": bias + reach}

    return scorer
