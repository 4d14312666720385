"""Choosing a bundle's data from its settings: a manifest, a published data set, or phantoms."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.covariates import refuse_giveaways
from afpe_monai.data.phantoms import STRUCTURES
from afpe_monai.data.scan_types import ScanType, scan_type
from afpe_monai.data.sources import splits
from afpe_monai.data.sources.columns import Manifest, open_manifest
from afpe_monai.data.sources.decathlon import listed_modalities, listed_structures
from afpe_monai.data.sources.labels import Meanings, read_unmarked
from afpe_monai.data.sources.manifest import as_names, manifest_of, read_labelled, read_unlabelled
from afpe_monai.data.sources.registry import (
    LISTS,
    find_list,
    read_phantoms,
    read_published,
    structure_phantoms,
)
from afpe_monai.data.sources.targets import find_targets
from afpe_monai.data.structures import measure_structures
from afpe_monai.errors import InputError, Problems, caveat, refuse_unused, start_caveats, unknown_name
from afpe_monai.tables import name_key
from afpe_monai.tasks import Multilabel, Regression, Task, find_task

logger = logging.getLogger(__name__)


def load_cohort(
    kind: str,
    dataset_dir: Path | None = None,
    manifest: Path | Iterable[Case] | None = None,
    dataset: str | Sequence[str] | None = None,
    *,
    targets: Sequence[str] | None = None,
    download: bool = False,
    download_url: str | None = None,
    phantoms: int = 0,
    split_seed: int = 0,
    task: Task | str | None = None,
    split_file: Path | None = None,
    blank: str | None = None,
    uncertain: str | None = None,
    channels: Sequence[str] | None = None,
    fold: Mapping[str, Any] | None = None,
    patient_column: str | None = None,
    evaluating: bool = False,
    learned_file: Path | None = None,
    segment: bool = False,
    structures: Any = None,
    unlabelled: int | None = None,
    pixel_size: float | str | None = None,
    phantom_dims: int = 3,
    series: Sequence[str] | None = None,
    covariates: Sequence[str] | None = None,
    segmented: Path | None = None,
) -> Cohort:
    """The labelled data that the settings name.

    Args:
        kind: What the bundle reads: "radiograph", "volume", "video" or "mask". To segment, "volume" or
            "image", where the label maps tell which it is.
        dataset_dir: The folder of a published data set. To segment, one with a dataset.json.
        manifest: The file that lists the user's own cases, or the cases. It takes precedence.
        dataset: Which MedMNIST files, or which NIH label table.
        targets: The manifest's target columns, where they are not evident; or which of NIH's findings.
        download: Fetch a missing MedMNIST file.
        download_url: A mirror to fetch it from, with `{name}` for the data set's name.
        phantoms: How many phantoms to generate when no data is named. With 0, that is an error.
        split_seed: Seeds the split of data that brings none.
        task: The kind of task; or the task of a trained network, which the data must fit.
        split_file: The split that training saved, which replaces a generated one.
        blank: What an empty cell means among findings: "unknown" (the default), "negative" or "positive".
        uncertain: The same for -1.
        channels: The manifest's columns that hold a case's images, in order.
        fold: In a cross-validation, `by` what the folds go, and the `index` of the one to test on.
        patient_column: The manifest's column of patients; or "by_folder", where the folder that holds a scan
            is its patient's; or "by_case", where no two cases share one.
        evaluating: Whether a trained model is to be scored. Unless the manifest lists a test split, that is
            then every case that is new to the model, going by `split_file` and `learned_file`.
        learned_file: The model's list of the cases that it was trained on.
        segment: Whether to learn label maps, which the task "segmentation" says too. A case's target is
            then its count of voxels of each structure.
        structures: Their names and values. By default those of a dataset.json, or all that the files hold.
        unlabelled: The value of voxels that nobody labelled.
        pixel_size: The setting of that name. 2D images are measured in mm only if it is a number.
        phantom_dims: Whether the phantoms to segment are 2D or 3D.
        series: The manifest's columns that hold a case's series, or words of their descriptions.
        covariates: Its columns that the network reads.
        segmented: A segmenter's predictions.csv, which adds masks and measurements to the manifest.

    Returns:
        The cases in their splits, with the task. No image has been decoded.
    """
    caveats = start_caveats()
    scan, targets, meanings = scan_type(kind), as_names(targets), Meanings(blank, uncertain)
    trained, synthetic = isinstance(task, Task), manifest is None and dataset_dir is None
    segment = segment or bool(task and (find_task(task) if isinstance(task, str) else task).is_dense)
    if segment and kind not in ("volume", "image"):
        raise InputError("This bundle does not segment. Train segment_afpe on label maps.")
    series, covariates = as_names(series), as_names(covariates)
    if segment or scan.is_label_map:
        refuse_unused(
            "the targets come from label maps", series=series, covariates=covariates, segmented=segmented
        )
    if manifest is None and (series or covariates):
        raise InputError("Series and covariates come from a manifest's columns. Give --manifest.")
    if not isinstance(manifest, Path | str):
        refuse_unused("there is no manifest", segmented=segmented)
    if synthetic:
        _announce_phantoms(phantoms, download)
    if segment and manifest is None:
        manifest = find_list(Path(dataset_dir or structure_phantoms(phantoms, phantom_dims)))
        structures = STRUCTURES if synthetic else structures

    if manifest is None:
        if dataset_dir is None:
            cohort = read_phantoms(scan, phantoms)
        else:
            cohort = read_published(scan, Path(dataset_dir), dataset, download, download_url, split_seed)
        cohort = _with_task(_with_findings(cohort, targets, meanings, trained), task)
        if not trained:
            refuse_unused(
                f"{cohort.name} is no manifest",
                channels=channels,
                patient_column=patient_column,
                uncertain=uncertain,
            )
    else:
        if isinstance(manifest, Path | str):
            roles: dict[str, Any] = {
                "label_is_value": scan.is_label_map,
                "segmented": segment,
                "labelled": True,
            }
            roles |= {"series": series, "covariates": covariates, "segmenter_table": segmented}
            listing = open_manifest(
                Path(manifest), as_names(channels), targets, patient_column=patient_column, **roles
            )
            for name in series if listing.series and not trained else ():  # Only new data may lack one.
                listing.table.column(name)
        else:
            listing = manifest_of(manifest, patient_column, bool(series))
            if segment and listing.cases[0].segmentation is None:
                raise InputError("To segment, each case needs a label map as its target.")
            segment, targets = listing.cases[0].segmentation is not None, targets or listing.free
        found, listed = _read_listed(listing, scan, targets, task, meanings, segment=segment)
        path = listing.table.path
        if segment:
            named = listed_structures(path)
            found, listed = measure_structures(listed, path, task, structures, named, unlabelled, pixel_size)
        elif not trained:
            unlabelled = unlabelled or any(case.unlabelled for case in listing.cases)
            refuse_unused("no target is a label map", structures=structures, unlabelled=unlabelled)
        name = "phantoms" if synthetic else "cases" if listing.cases else _name_of(path)
        column = listing.roles.get("patient")
        cohort = splits.split_by_patient(
            name, found, listed, split_seed, column, patient_column, trained=trained
        )
        if not listing.cases:
            cohort = replace(cohort, tables=(path,), modalities=listed_modalities(path, listing.images))
        if scan.measured and not segment:
            cohort = replace(cohort.map(_as_label_map), task=scan.measured)

    _note_positives_only(cohort)
    if covariates and not trained:
        refuse_giveaways(cohort, covariates)
    cohort = splits.hold_out(replace(cohort, synthetic=synthetic), fold, split_seed)
    if evaluating and manifest is not None and not synthetic:
        cohort = splits.for_evaluation(cohort, split_file, learned_file)
    else:
        cohort = splits.with_saved_split(cohort, split_file, split_seed)
    return replace(splits.note_leaks(cohort), caveats=tuple(dict.fromkeys(caveats)))


def read_cases(
    path: Path | str, kind: str, channels: Sequence[str] | None = None, **options: Any
) -> list[Case]:
    """The cases of a manifest in its order, to predict: without targets, and without a split.

    A case whose file is missing is listed too, so that reading reports it and the others are predicted.
    `options` are `open_manifest`'s.
    """
    scan = scan_type(kind)
    cases = read_unlabelled(Path(path), channels, label_is_value=scan.is_label_map, **options)
    return list(map(_as_label_map, cases)) if scan.is_label_map else cases


def _announce_phantoms(count: int, download: bool) -> None:
    if download:
        raise InputError("--download needs --dataset_dir, the folder to download into.")
    if not count:
        raise InputError("Name the data to score: give --dataset_dir or --manifest.")
    logger.warning(
        "SYNTHETIC DATA: without --dataset_dir or --manifest, this run uses %d generated phantoms.", count
    )


def _name_of(manifest: Path) -> str:
    return manifest.resolve().parent.name if manifest.name in LISTS else manifest.stem


def _read_listed(
    manifest: Manifest,
    scan: ScanType,
    targets: Sequence[str],
    task: Task | str | None,
    meanings: Meanings,
    *,
    segment: bool,
) -> tuple[Task, splits.Listed]:
    """The cases, with their targets where those are listed and not measured on label maps."""
    found: Task = Regression(())
    problems, read_target = Problems(), None
    if not (segment or scan.is_label_map):
        with problems.collect():
            found, table, read_target = find_targets(manifest, targets, scan.usual_task.kind, task, meanings)
            manifest = replace(manifest, table=table)
    elif not isinstance(task, Task):
        stated = task != "segmentation" and task
        refuse_unused("the targets come from label maps", targets=targets, task=stated, **vars(meanings))
    return found, read_labelled(manifest, read_target, problems)


def _as_label_map(case: Case) -> Case:
    if case.channels:
        raise InputError(
            f"{case.id} has several images, but this bundle reads one label map. List only that."
        )
    return replace(case, scan=case.mask or case.scan, mask=None)


def _with_findings(cohort: Cohort, names: Sequence[str], meanings: Meanings, trained: bool) -> Cohort:
    """A published data set with only the findings that the user `names`, and its empty cells filled."""
    if not isinstance(cohort.task, Multilabel):
        if not trained:
            refuse_unused(f"{cohort.name} has no findings", targets=names, blank=meanings.blank)
        return cohort
    indices = {name_key(name): index for index, name in enumerate(cohort.task.outputs)}
    if unknown := [name for name in names if name_key(name) not in indices]:
        raise unknown_name("finding", unknown[0], cohort.task.outputs)
    kept = list(dict.fromkeys(indices[name_key(name)] for name in names or cohort.task.outputs))
    count = int(np.isnan([case.target for case in cohort.every_case()])[:, kept].sum())
    refuse_unused(f"{cohort.name} has no empty cells", blank=not (count or trained) and meanings.blank)
    blank = read_unmarked(+Counter({"": count}), meanings).get("", np.nan)

    def choose(case: Case) -> Case:
        return replace(
            case, target=tuple(blank if math.isnan(case.target[i]) else case.target[i] for i in kept)
        )

    return replace(cohort.map(choose), task=Multilabel(tuple(cohort.task.outputs[i] for i in kept)))


def _with_task(cohort: Cohort, task: Task | str | None) -> Cohort:
    """A published data set under a variant of its own task, such as one with another loss."""
    kind = task.kind if isinstance(task, Task) else task or cohort.task.kind
    if not issubclass(variant := find_task(kind), type(cohort.task)):
        raise InputError(f"{cohort.name} is a {cohort.task.kind} data set, so its task cannot be {kind}.")
    if isinstance(task, Task) and cohort.task.outputs != task.outputs:
        raise InputError(
            f"The weights predict {', '.join(task.outputs)}, but {cohort.name} has "
            f"{', '.join(cohort.task.outputs)}. Name the data that they were trained for."
        )
    return replace(cohort, task=variant(cohort.task.outputs))


def _note_positives_only(cohort: Cohort) -> None:
    if not isinstance(cohort.task, Multilabel):
        return
    targets = np.array([case.target for case in cohort.every_case()])
    if (always := (targets == 1).any(axis=0) & ~(targets == 0).any(axis=0)).any():
        names = ", ".join(np.compress(always, cohort.task.outputs))
        caveat(
            f"Nothing can be learned or scored for a finding with only positive cases: {names}.",
            "If an empty cell or -1 means absent, give --blank negative or --uncertain negative.",
        )
