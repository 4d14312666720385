"""Scoring a trained bundle, or any tool's label maps, and writing the results."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from monai.transforms import Compose
from tqdm import tqdm

from afpe_monai.analysis.bootstrap import finite_or_none
from afpe_monai.analysis.cautions import anonymous, recorded_warnings
from afpe_monai.analysis.clinical import subgroups_of
from afpe_monai.analysis.evaluation import write_evaluation, write_worst_slices
from afpe_monai.analysis.label_maps import Readout
from afpe_monai.analysis.predictions import Predictions, holds_predictions, score
from afpe_monai.analysis.report import check_report_folder
from afpe_monai.bundle.config import Config, refuse_unused, resolve
from afpe_monai.bundle.folder import METADATA_KEY, Bundle, Description
from afpe_monai.bundle.provenance import count_learned, leak_warning
from afpe_monai.bundle.writing import describe_training
from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.dataset import Preprocessor, check_cases
from afpe_monai.data.features import with_cached_features
from afpe_monai.data.geometry import Source
from afpe_monai.data.identity import table_digests
from afpe_monai.data.readers.guards import name_a_few
from afpe_monai.data.structures import read_structures, survey
from afpe_monai.data.transforms import LoadScand, ToStackd
from afpe_monai.data.writing import stem_of
from afpe_monai.errors import InputError, list_problems
from afpe_monai.tables import name_key
from afpe_monai.tasks import Segmentation
from afpe_monai.workflow.datasets import label_map_folder, load_data, prepare
from afpe_monai.workflow.distributed import rank
from afpe_monai.workflow.evaluator import Evaluator, names_of
from afpe_monai.workflow.outcomes import Outcome, Segmented, gather_outcomes
from afpe_monai.workflow.predictor import Predictor
from afpe_monai.workflow.segmenting import for_report

logger = logging.getLogger(__name__)

# The settings that metrics.json records, where the network or its input depends on them.
RECORDED_SETTINGS = ("encoding", "coordinates", "anisotropy", "stride", "clips")
# What `evaluate --label-maps` reads. It has no model.
LABEL_MAP_SETTINGS = (
    *("manifest", "dataset_dir", "structures", "unlabelled", "patient_column", "spacing", "channels"),
    *("split", "subgroups", "surface_tolerance", "resamples", "report", "seed", "overwrite"),
)
SNAPSHOT_SIZE = (192, 192)


def evaluate(config: Config) -> str:
    """Score one split, write the predictions, scores and report to `output_dir`, and return a summary."""
    bundle, split, output = config.bundle, config.settings.split, _check_output(config)
    config = prepare(config | {"validate#dataset#split": split})
    predictor, cohort, dataset = Predictor(config), config.objects["cohort"], config.build("validate#dataset")
    if not (cases := dataset.cases):
        raise InputError(f"{cohort.name} has no {split} cases. Choose another --split.")
    subgroups_of(cases, config.settings.subgroups)
    with recorded_warnings() as warnings:
        unfit = check_cases(dataset, workers=config.settings.num_workers, allow_unfit=True)
        if len(unfit) == len(cases):
            raise InputError(list_problems("No scan fits the model:", list(dict.fromkeys(unfit.values()))))
        dataset = dataset.with_cases([case for case in cases if case.id not in unfit], quiet=True)
        handlers, folder = config.build("validate#handlers"), label_map_folder(config)
        evaluator = Evaluator.of(
            predictor, with_cached_features(dataset, predictor.network), handlers, folder
        )
        evaluator.run()
    if rank() != 0:
        return ""
    found = {each.id: each for each in evaluator.outcomes}
    evaluator.outcomes = [found.get(case.id) or _unanswered(case, unfit[case.id], cohort) for case in cases]
    predictions, learned = evaluator.predictions(), count_learned(bundle, dataset)
    cautions = [*(f"In training: {each.strip()}" for each in bundle.facts.get("caveats", ()))]
    cautions = [each for each in cautions if each.removeprefix("In training: ") not in cohort.caveats]
    cautions += [leak_warning(learned, f"{len(cases):,} cases", "this model")] * bool(learned)
    context = {
        "bundle": bundle.name,
        "model": bundle.root.resolve().name,
        "settings": {name: config.build(name) for name in RECORDED_SETTINGS if name in bundle.fitted},
        "seen_in_training": learned,
    }
    summary = _write(
        config,
        evaluator.outcomes,
        predictions,
        predictor.readout,
        cases,
        context,
        cautions=[*cautions, *anonymous(warnings, cases)],
        history=bundle.history(),
        metric=bundle.facts.get("key_metric"),
        decisions=predictor.decisions,
        methods=describe_training(bundle),
    )
    logger.info("%s\nWrote the results to %s.", summary, output)
    return summary


def evaluate_bundle(bundle: str, output: Path, settings: Mapping[str, Any]) -> None:
    """`afpe-monai evaluate BUNDLE`: every case of the data that is named, unless `split` names a part."""
    names_data = any(settings.get(name) for name in ("manifest", "dataset_dir"))
    overrides = {"split": "all" if names_data else "test", **settings, "output_dir": output}
    config = resolve(Bundle.find(bundle), overrides=overrides, stage="evaluation")
    refuse_unused(config.unused)
    evaluate(config)


def evaluate_label_maps(folder: Path, output: Path, settings: Mapping[str, Any]) -> None:
    """`afpe-monai evaluate --label-maps`: score the files in `folder` that have the scans' stems."""
    refuse_unused({name: "there is no model" for name in settings if name not in LABEL_MAP_SETTINGS})
    if not any(settings.get(name) for name in ("manifest", "dataset_dir")):
        raise InputError("Name the scans and their true label maps: give --manifest.")
    in_mm = {"pixel_size": 1.0} if settings.get("spacing") else {}  # Otherwise images are measured in pixels.
    overrides = {"split": "all", **settings, **in_mm, "output_dir": output}
    config = resolve(Bundle.find("segment_afpe"), overrides=overrides)
    _check_output(config)
    cohort, split = load_data(config), config.settings.split
    if split != "all" and cohort.generated_split and not (split == "test" and cohort.lists_test):
        raise InputError(f"{cohort.name} lists no {split} split. Leave out --split.")
    config.bind({"cohort": cohort})
    cases = sorted(cohort.every_case() if split == "all" else cohort.splits[split], key=lambda case: case.id)
    task: Any = cohort.task
    subgroups_of(cases, config.settings.subgroups)
    _check_values(files := _match(cases, folder), task)
    load = LoadScand("volume" if task.unit == "ml" else "image", config.settings.spacing, task.unit != "px")
    preprocess = Preprocessor(Compose([load, _to_grey, ToStackd(None, SNAPSHOT_SIZE, task)]))
    outcomes: list[Outcome] = []
    with recorded_warnings() as warnings:
        for case, file in zip(tqdm(cases, "Scoring", leave=False, disable=None), files, strict=True):
            true, predicted = preprocess(case), preprocess(replace(case, segmentation=file, unlabelled=()))
            stack = Source(**predicted["source"]).read_reference()
            found = Segmented(
                stack[None] * (stack < len(task.channels)),
                Source(**true["source"]),
                np.atleast_3d(true["image"][0].numpy()),
            )
            outcome = Outcome(case.id, case.patient, facts={"segmentation": file.name})
            outcomes.append(
                for_report(outcome, task, found, Readout(), config.settings.surface_tolerance, outcomes)
            )
    predictions = gather_outcomes(Description({METADATA_KEY: {}}), task, outcomes)
    context = {"label_maps": folder.resolve().name}
    summary = _write(
        config, outcomes, predictions, Readout(), cases, context, cautions=anonymous(warnings, cases)
    )
    logger.info("%s\nWrote the results to %s.", summary, output)


def refuse_to_replace(folder: Path, overwrite: bool) -> None:
    if (table := folder / "predictions.csv").is_file() and not holds_predictions(table):
        raise InputError(f"{table} holds more than predictions. Move it, or choose another folder.")
    if not overwrite and any((folder / name).exists() for name in ("predictions.csv", "metrics.json")):
        raise InputError(f"{folder} already holds results. Choose another folder, or add --overwrite True.")


def _check_output(config: Config) -> Path:
    if (output := config.settings.output_dir) is None:
        raise InputError("Name a folder for the results: give --output_dir.")
    refuse_to_replace(output, config.settings.overwrite)
    check_report_folder(output, "evaluation", "metrics.json")
    return output


def _unanswered(case: Case, reason: str, cohort: Cohort) -> Outcome:
    true = None if cohort.task.is_dense or case.target is None else np.array(case.target, np.float32)
    return Outcome(case.id, case.patient, true, facts={"note": reason})


def _write(
    config: Config,
    outcomes: Sequence[Outcome],
    predictions: Predictions,
    readout: Readout,
    cases: Sequence[Case],
    context: Mapping[str, Any],
    cautions: Sequence[str],
    **details: Any,
) -> str:
    """The results, and in a folder each what follows from several cases, such as an ejection fraction."""
    settings, cohort, summaries = config.settings, config.objects["cohort"], []
    output = Path(str(settings.output_dir))
    context = {
        **context,
        "data": cohort.name,
        "label_tables": table_digests(cohort) or None,
        "split": settings.split,
    }
    predictions = replace(predictions, synthetic=predictions.synthetic or cohort.synthetic)
    predictions = _without_unlabelled(predictions, config) if cohort.task.is_dense else predictions
    options: dict[str, Any] = {
        "seed": settings.seed,
        "resamples": settings.resamples,
        "report": settings.report,
    }
    options["cautions"], derived = [*cohort.caveats, *cautions], {}
    for name, own in readout.derive(predictions, np.array([each.summaries for each in outcomes])).items():
        summary = write_evaluation(own, output / name, context, **options)
        summaries.append(f"{name.replace('_', ' ').capitalize()}:\n{summary}\n")
        derived[name] = {metric: finite_or_none(value) for metric, value in score(own).items()}
    details["subgroups"] = subgroups_of(cases, settings.subgroups)
    details["snapshots"] = {each.id: each.snapshot for each in outcomes if each.snapshot}
    details["worst_slices"] = {
        (each.id, index): own for each in outcomes for index, own in each.worst_slices.items()
    }
    if cohort.task.is_dense and settings.fold and not settings.report:
        write_worst_slices(output, predictions, details["worst_slices"])
    return "\n".join(
        [*summaries, write_evaluation(predictions, output, context | derived, **options, **details)]
    )


def _without_unlabelled(predictions: Predictions, config: Config) -> Predictions:
    """A structure that no label map holds was not labelled, unless `structures` is typed and names it."""
    cohort: Cohort = config.objects["cohort"]
    typed = read_structures(config.settings.structures) if "structures" in config.typed else {}
    is_labelled = np.nansum([case.target for case in cohort.every_case()], axis=0) > 0
    is_labelled |= [name_key(name) in map(name_key, typed) for name in cohort.task.outputs]
    known = np.where(is_labelled, 1, np.nan).astype(np.float32)
    measures = {name: values * known for name, values in predictions.measures.items()}
    return replace(predictions, true=predictions.truth.astype(np.float32) * known, measures=measures)


def _check_values(files: Sequence[Path], task: Segmentation) -> None:
    """A tool that numbers the structures in its own way must not just score 0."""
    held, stray = set(), set()
    for contents in map(survey, files):
        for value, places in contents.structures(task).items():
            held |= set(places)
            stray |= set() if places else {contents.name(value)}
    absent = [name for place, name in enumerate(task.outputs) if place not in held]
    if stray and absent:
        raise InputError(
            f"The label maps to score hold {name_a_few(sorted(stray))}, which is no structure's value, and "
            f"lack {name_a_few(absent)}. Give them the true label maps' values, or name the --structures "
            "that both have."
        )


def _match(cases: Sequence[Case], folder: Path) -> list[Path]:
    """Each case's label map: named as `predict` would, by the scan's stem, or as nnU-Net does."""
    if not folder.is_dir():
        raise InputError(f"--label-maps {folder} is no folder.")
    files: dict[str, list[Path]] = {}
    for file in sorted(folder.absolute().iterdir()):
        if file.suffix.lower() not in (".json", ".csv", ".pkl", ".npz", ".raw", ".zraw", ".img", ".mp4"):
            files.setdefault(stem_of(file), []).append(file)
    names = names_of(cases)
    found = [files.get(name) or files.get(re.sub(r"_\d{4}$", "", name), []) for name in names]
    if odd := [f"{name}: {len(own)} files" for name, own in zip(names, found, strict=True) if len(own) != 1]:
        raise InputError(list_problems(f"{folder} needs one label map with each of these stems:", odd))
    return [own[0] for own in found]


def _to_grey(sample: Mapping[str, Any]) -> dict[str, Any]:
    """For the report's pictures alone."""
    image = sample["image"].float()
    low, high = np.percentile(image[0].numpy()[..., ::2], [0.5, 99.5])
    return {**sample, "image": ((image - low) * (255 / max(high - low, 1e-9))).clamp(0, 255)}
