"""Choosing a bundle's data from its settings: a manifest, a published data set, or phantoms."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.folds import hold_out
from afpe_monai.data.scans import ScanType, scan_type
from afpe_monai.data.sources.manifest import as_names, read_manifest, read_unlabelled
from afpe_monai.data.sources.memory import CASES, as_manifest, prepare_cases
from afpe_monai.data.sources.problems import with_caveats
from afpe_monai.data.sources.registry import Request, find_source
from afpe_monai.data.sources.splitting import (
    for_evaluation,
    note_leaks,
    read_split_name,
    split_by_patient,
    with_saved_split,
)
from afpe_monai.data.sources.targets import find_targets
from afpe_monai.data.structures import measure_structures
from afpe_monai.errors import InputError, unknown_name
from afpe_monai.tables import name_key
from afpe_monai.tasks import Multilabel, Regression, Segmentation, Task, find_task
from afpe_monai.tasks.cells import MEANINGS, Meanings, warn_unused
from afpe_monai.tasks.findings import warn_of_positives_only

logger = logging.getLogger(__name__)


@with_caveats
def load_cohort(
    kind: str,
    dataset_dir: Path | None = None,
    manifest: Path | None = None,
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
) -> Cohort:
    """The labelled data that the settings name.

    Args:
        kind: What the bundle reads: "radiograph", "volume", "video" or "mask".
        dataset_dir: The folder of the published data set.
        manifest: A list of the user's own files, which takes precedence.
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
    """
    scan, targets, meanings = scan_type(kind), as_names(targets), Meanings(blank, uncertain)
    if isinstance(task, str) and find_task(task).is_dense:
        raise InputError("This bundle does not segment. Train segment_afpe on label maps.")
    if manifest is not None:
        cohort = _own_data(
            scan,
            Path(manifest),
            seed=split_seed,
            targets=targets,
            task=task,
            channels=channels,
            patient_column=patient_column,
            **vars(meanings),
        )
    elif dataset_dir is not None:
        cohort = _published_data(
            scan, Request(Path(dataset_dir), dataset, download, download_url, split_seed)
        )
    elif download:
        raise InputError("--download needs --dataset_dir, the folder to download into.")
    elif phantoms:
        logger.warning(
            "SYNTHETIC DATA: without --dataset_dir, this run uses %d generated phantoms.", phantoms
        )
        cohort = replace(find_source(scan).phantoms(phantoms), name="phantoms", synthetic=True)
    else:
        raise InputError("Name the data to score: give --dataset_dir or --manifest.")
    if manifest is None:
        cohort = _with_targets(cohort, targets) if targets else cohort
        cohort = _with_task(cohort, task.kind if isinstance(task, Task) else task or cohort.task.kind)
        cohort = _with_blanks(cohort, blank)
        warn_unused(f"{cohort.name} has no uncertain findings", uncertain=uncertain)
        warn_unused(f"{cohort.name} is not a manifest", channels=channels, patient_column=patient_column)
    if isinstance(task, Task) and cohort.task != task:
        raise InputError(
            f"The weights predict {', '.join(task.outputs)}, but {cohort.name} has "
            f"{', '.join(cohort.task.outputs)}. Name the data that they were trained for."
        )
    cohort = hold_out(cohort, fold, split_seed)
    if evaluating and manifest is not None:
        return note_leaks(for_evaluation(cohort, split_file, learned_file))
    return note_leaks(with_saved_split(cohort, split_file, split_seed))


@with_caveats
def cohort_of(
    cases: Iterable[Case],
    kind: str,
    *,
    task: Task | str | None = None,
    structures: Any = None,
    unlabelled: int | None = None,
    pixel_size: float | str | None = "auto",
    split_seed: int = 0,
    split_file: Path | None = None,
    patient_column: str | None = None,
) -> Cohort:
    """The cohort that a manifest of `cases` would give. The arguments are those of `load_cohort`.

    It is a segmentation if the cases' targets are label maps.
    """
    scan, cases = scan_type(kind), prepare_cases(cases)
    manifest, found = as_manifest(cases), scan.measured or Regression(())
    if cases[0].segmentation is not None:
        trained = task if isinstance(task, Segmentation) else None
        found, cases = measure_structures(
            cases, CASES, task=trained, structures=structures, unlabelled=unlabelled, pixel_size=pixel_size
        )
    elif scan.is_label_map:
        cases = list(map(_as_label_map, cases))
    elif not manifest.free:
        raise InputError("The cases have no targets. Give each one, as in Case(scan, target).")
    else:
        targets = find_targets(manifest, manifest.free, scan.usual_task.kind, task, Meanings())
        rows = zip(cases, targets.table.rows, strict=True)
        found, cases = targets.task, [replace(case, target=targets.read(row)) for case, row in rows]
    table, column = manifest.table, manifest.roles.get("split")
    splits = [column and read_split_name(table, row, column) for row in table.rows]
    listed = list(zip(splits, cases, strict=True))
    cohort = split_by_patient(
        "cases", found, listed, split_seed, None, patient_column, trained=isinstance(task, Task)
    )
    return note_leaks(with_saved_split(cohort, split_file, split_seed))


def read_cases(path: Path | str, kind: str, channels: Sequence[str] | None = None) -> list[Case]:
    """The cases of a manifest in its order, to predict: without targets, and without a split.

    A case whose file is missing is listed too, so that reading reports it and the others are predicted.
    """
    scan = scan_type(kind)
    cases = read_unlabelled(Path(path), channels, label_is_value=scan.is_label_map)
    return list(map(_as_label_map, cases)) if scan.is_label_map else cases


def _own_data(scan: ScanType, manifest: Path, **options: Any) -> Cohort:
    cohort = read_manifest(
        manifest, default_kind=scan.usual_task.kind, needs_targets=not scan.is_label_map, **options
    )
    if scan.measured is None:
        return cohort
    return replace(cohort.map(_as_label_map), task=scan.measured)


def _as_label_map(case: Case) -> Case:
    if case.channels:
        raise InputError(
            f"{case.id} has several images, but this bundle reads one label map. List only that."
        )
    return replace(case, scan=case.mask or case.scan, mask=None)


def _published_data(scan: ScanType, request: Request) -> Cohort:
    folder = request.folder
    if folder.is_file():
        raise InputError(f"dataset_dir {folder} is a file. Give its folder, or pass a list as --manifest.")
    if not folder.is_dir() and not request.download:
        raise InputError(f"dataset_dir {folder} does not exist. Give the folder that holds the data.")
    return find_source(scan, folder, request.dataset).read(request)


def _with_targets(cohort: Cohort, targets: Sequence[str]) -> Cohort:
    """A published data set with only some of its findings."""
    if not isinstance(cohort.task, Multilabel):
        logger.warning("targets has no effect: %s has no columns to choose among.", cohort.name)
        return cohort
    places = {name_key(name): place for place, name in enumerate(cohort.task.outputs)}
    for name in targets:
        if name_key(name) not in places:
            raise unknown_name("finding", name, cohort.task.outputs)
    kept = list(dict.fromkeys(places[name_key(name)] for name in targets))
    chosen = cohort.map(
        lambda case: replace(case, target=case.target and tuple(case.target[i] for i in kept))
    )
    return replace(chosen, task=Multilabel(tuple(cohort.task.outputs[place] for place in kept)))


def _with_blanks(cohort: Cohort, blank: str | None) -> Cohort:
    """A published data set whose unknown findings, its empty cells, mean what `blank` says."""
    targets = [case.target for cases in cohort.splits.values() for case in cases if case.target]
    if not (count := sum(map(math.isnan, chain.from_iterable(targets)))):
        warn_unused(f"{cohort.name} has no empty cells", blank=blank)
        return cohort
    if blank:
        logger.info("%s: %d empty cell(s) count as %s.", cohort.name, count, blank)
    value = MEANINGS[blank or "unknown"]

    def fill(target: Sequence[float]) -> tuple[float, ...]:
        return tuple(value if math.isnan(cell) else cell for cell in target)

    columns = zip(cohort.task.outputs, map(fill, zip(*targets, strict=True)), strict=True)
    warn_of_positives_only(
        cohort.name, [name for name, cells in columns if 1 in cells and 0 not in cells], "blank"
    )
    return cohort.map(lambda case: replace(case, target=case.target and fill(case.target)))


def _with_task(cohort: Cohort, kind: str) -> Cohort:
    """A published data set under a variant of its own task, such as one with another loss."""
    if not issubclass(task := find_task(kind), type(cohort.task)):
        raise InputError(f"{cohort.name} is a {cohort.task.kind} data set, so its task cannot be {kind}.")
    return replace(cohort, task=task(cohort.task.outputs))
