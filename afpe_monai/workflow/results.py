"""What `run evaluation` and `run inference` leave in their `output_dir`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from afpe_monai.analysis.bootstrap import finite_or_none
from afpe_monai.analysis.cautions import unlearned_warning
from afpe_monai.analysis.evaluation import write_evaluation
from afpe_monai.analysis.metrics import score
from afpe_monai.analysis.predictions import Predictions, holds_predictions
from afpe_monai.analysis.report import check_report_folder
from afpe_monai.analysis.subgroups import subgroups_of
from afpe_monai.bundle.folder import METADATA_KEY, Bundle
from afpe_monai.bundle.methods import describe_training
from afpe_monai.bundle.overlap import count_learned, leak_warning
from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.dataset import CachedCases, ReadableCases, check_cases
from afpe_monai.data.identity import table_digests
from afpe_monai.errors import InputError
from afpe_monai.workflow.distributed import rank
from afpe_monai.workflow.scoring import CollectPredictions

logger = logging.getLogger(__name__)

SYNTHETIC_WARNING = "SYNTHETIC: these weights were trained on phantoms, and say nothing about real images."


@dataclass
class EvaluationWriter:
    """Score one split, and write predictions.csv, metrics.json and a report.

    Args:
        settings: Recorded in metrics.json, beside the bundle, the data and the split.
        subgroups: Columns of the manifest to give the main metric by.
    """

    bundle: Bundle
    output_dir: Path
    overwrite: bool
    split: str
    seed: int
    resamples: int
    report: bool
    settings: Mapping[str, Any]
    subgroups: Sequence[str] | str | None = None

    def __post_init__(self) -> None:
        _refuse_to_replace(Path(self.output_dir), self.overwrite)
        self._dataset: CachedCases | None = None
        check_report_folder(Path(self.output_dir), "evaluation", "metrics.json")

    def check_data(self, cohort: Cohort, dataset: CachedCases, workers: int = 0) -> None:
        if not len(dataset):
            raise InputError(f"{cohort.name} has no {self.split} cases. Choose another --split.")
        subgroups_of(dataset.cases, self.subgroups)
        check_cases(dataset, workers=workers)
        self._dataset = dataset

    def write(self, cohort: Cohort, collector: CollectPredictions) -> None:
        if rank() != 0:
            return
        scored = self._dataset or cohort.cases(self.split)
        learned = count_learned(self.bundle, scored)
        context = {
            "bundle": self.bundle.name,
            "model": self.bundle.root.resolve().name,
            "data": cohort.name,
            "label_tables": table_digests(cohort) or None,
            "split": self.split,
            "settings": self.settings,
            "seen_in_training": learned,
        }
        predictions = collector.predictions()
        derived = self._write_derived(collector, context)
        if flagged := unfamiliar_warnings(predictions):
            logger.info("%d of %d cases are unfamiliar. The scores include them.", len(flagged), len(scored))
        by_id = {case.id: case for case in cohort.cases(self.split)}
        summary = write_evaluation(
            predictions,
            Path(self.output_dir),
            context | derived,
            seed=self.seed,
            resamples=self.resamples,
            history=self.bundle.history(),
            report=self.report,
            cautions=[leak_warning(learned, f"{len(scored):,} cases", "this model")] if learned else [],
            sections=collector.sections() if self.report else (),
            metric=self.bundle.metadata[METADATA_KEY].get("key_metric"),
            decisions=collector.decisions,
            subgroups=subgroups_of(
                [by_id[name] for name in predictions.ids if self.subgroups], self.subgroups
            ),
            methods=describe_training(self.bundle),
        )
        logger.info("%s\nWrote the results to %s.", summary, self.output_dir)

    def _write_derived(self, collector: CollectPredictions, context: Mapping[str, Any]) -> dict[str, Any]:
        """Evaluate what follows from several cases, each in a folder. Return their scores."""
        scores = {}
        for name, predictions in collector.derived().items():
            options: dict[str, Any] = {"seed": self.seed, "resamples": self.resamples, "report": self.report}
            summary = write_evaluation(predictions, Path(self.output_dir) / name, context, **options)
            logger.info("%s:\n%s\n", name.replace("_", " ").capitalize(), summary)
            scores[name] = {metric: finite_or_none(value) for metric, value in score(predictions).items()}
        return scores


@dataclass
class PredictionWriter:
    """Write predictions.csv for the inputs that could be read, then fail if some could not."""

    output_dir: Path
    overwrite: bool

    def __post_init__(self) -> None:
        _refuse_to_replace(Path(self.output_dir), self.overwrite)

    def write(self, start: Callable[[], None], dataset: ReadableCases, collector: CollectPredictions) -> None:
        if not dataset.cases:
            raise InputError("Name the files to predict: give --dataset_dir a file or a folder.")
        start()
        predictions, path = collector.predictions(), Path(self.output_dir) / "predictions.csv"
        write_predictions(predictions, dataset.cases, path)
        dataset.raise_problems()


def write_predictions(predictions: Predictions, cases: Sequence[Case], path: Path) -> None:
    if predictions.ids:
        replace(predictions, facts={**predictions.facts, **_mask_columns(predictions.ids, cases)}).write(path)
        logger.info("Wrote %d prediction(s) to %s.", len(predictions.ids), path)
        if predictions.synthetic:
            logger.warning(SYNTHETIC_WARNING)
        if predictions.unlearned:
            logger.warning("%s", unlearned_warning(predictions.unlearned))
        for warning in unfamiliar_warnings(predictions):
            logger.warning("%s", warning)


def unfamiliar_warnings(predictions: Predictions) -> list[str]:
    return [
        f"{name} is unfamiliar, so do not rely on its prediction: {reason}."
        for name, reason in zip(predictions.ids, predictions.unfamiliar or (), strict=False)
        if reason
    ]


def _mask_columns(ids: Sequence[str], cases: Sequence[Case]) -> dict[str, list[Any]]:
    """For cases cut out of label maps, the columns that join them to other tables, such as `feret`'s."""
    by_id = {case.id: case for case in cases}
    rows = [by_id[name] for name in ids]
    if all(case.label is None for case in rows):
        return {}
    columns: dict[str, list[Any]] = {
        "image": [case.id.removesuffix(f"#{case.label}") for case in rows],
        "mask_label": [case.label for case in rows],
        "label_name": [case.label_name for case in rows],
    }
    return {name: values for name, values in columns.items() if any(values)}


def _refuse_to_replace(folder: Path, overwrite: bool) -> None:
    if (table := folder / "predictions.csv").is_file() and not holds_predictions(table):
        raise InputError(f"{table} holds more than predictions. Move it, or choose another --output_dir.")
    if not overwrite and any((folder / name).exists() for name in ("predictions.csv", "metrics.json")):
        raise InputError(
            f"{folder} already holds results. Choose another --output_dir, or add --overwrite True."
        )
