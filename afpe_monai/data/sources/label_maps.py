"""Scans with label maps to learn: a manifest, a Decathlon or nnU-Net folder, or phantoms."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.folds import hold_out
from afpe_monai.data.phantoms.structures import STRUCTURES, write_structure_phantoms
from afpe_monai.data.sources.manifest import read_segmented
from afpe_monai.data.sources.problems import Problems
from afpe_monai.data.sources.registry import phantom_folder
from afpe_monai.data.sources.splitting import make_cohort, with_saved_split
from afpe_monai.data.structures import (
    Contents,
    count_voxels,
    find_structures,
    read_structures,
    survey,
    warn_of_other_labels,
)
from afpe_monai.errors import InputError
from afpe_monai.files import read_json
from afpe_monai.tables import name_key
from afpe_monai.tasks.segmentation import MAX_STRUCTURES, Segmentation

logger = logging.getLogger(__name__)

LISTS = ("dataset.json", "segmentation.csv")


def load_label_maps(
    dataset_dir: Path | None = None,
    manifest: Path | None = None,
    *,
    channels: Any = None,
    structures: Any = None,
    unlabelled: int | None = None,
    pixel_size: float | str | None = None,
    phantoms: int = 0,
    phantom_dims: int = 3,
    split_seed: int = 0,
    task: Segmentation | None = None,
    split_file: Path | None = None,
    fold: Mapping[str, Any] | None = None,
) -> Cohort:
    """The cases to segment. Each one's target is the count of voxels of each structure.

    Args:
        dataset_dir: A folder with one of `LISTS`.
        structures: Names and values. By default those of a dataset.json, or else all that the files hold.
        unlabelled: The value of voxels that nobody labelled.
        pixel_size: The setting of that name. Images are measured in mm only if it is a number.
        phantom_dims: 2 for pictures, 3 for volumes.
        task: That of a trained network, whose structures are then the ones to find.
    """
    if synthetic := manifest is None and dataset_dir is None:
        manifest, structures = _phantoms(phantoms, phantom_dims), STRUCTURES
    path = Path(manifest) if manifest is not None else _list_in(Path(str(dataset_dir)))
    listed = read_segmented(path, channels)
    structures = structures or _listed_structures(path)
    task, cases = measure_structures([c for _, c in listed], path, task, structures, unlabelled, pixel_size)
    measured = [(split, case) for (split, _), case in zip(listed, cases, strict=True)]
    name = "phantoms" if synthetic else path.resolve().parent.name if path.name in LISTS else path.stem
    cohort = replace(make_cohort(name, task, measured, split_seed), tables=(path,), synthetic=synthetic)
    return with_saved_split(hold_out(cohort, fold, split_seed), split_file, split_seed)


def measure_structures(
    cases: list[Case],
    path: Path,
    task: Segmentation | None,
    structures: Any,
    unlabelled: int | None,
    pixel_size: float | str | None,
) -> tuple[Segmentation, list[Case]]:
    """The task, and `cases` with the count of voxels of each structure as their targets."""
    files = _survey_all(cases, path)
    if task is None:
        named = read_structures(structures)
        task = _find_task(named, unlabelled, files, in_mm=isinstance(pixel_size, int | float))
    warn_of_other_labels(task, files)
    return task, [replace(c, target=count_voxels(task, file)) for c, file in zip(cases, files, strict=True)]


def _phantoms(count: int, dims: int) -> Path:
    if not count:
        raise InputError("Name the data to score: give --dataset_dir or --manifest.")
    logger.warning("SYNTHETIC DATA: without --manifest, this run uses %d generated phantoms.", count)
    write = partial(write_structure_phantoms, spatial_dims=dims)
    return _list_in(phantom_folder(write, f"structures{dims}d", count))


def _list_in(folder: Path) -> Path:
    for name in LISTS:
        if (folder / name).is_file():
            return folder / name
    raise InputError(
        f"dataset_dir {folder} is no folder with a dataset.json, as the Decathlon's and nnU-Net's are. "
        "List your files in a --manifest with the columns image and segmentation."
    )


def _listed_structures(path: Path) -> Any:
    labels = read_json(path).get("labels") if path.suffix.lower() == ".json" else None
    return labels[1:] if isinstance(labels, list) else labels


def _survey_all(cases: list[Case], path: Path) -> list[Contents]:
    files, problems = [], Problems()
    for case in tqdm(cases, "Finding the labels", leave=False, delay=2, disable=None):
        with problems.collect():
            files.append(survey(case.segmentation or Path()))
    problems.raise_if_any(path)
    if len({file.is_picture for file in files}) > 1:
        odd = next(case for case, file in zip(cases, files, strict=True) if file.is_picture)
        raise InputError(f"{path} mixes volumes with pictures, such as {odd.segmentation}. List one kind.")
    return files


def _find_task(
    named: dict[int, str], unlabelled: int | None, files: list[Contents], in_mm: bool
) -> Segmentation:
    if unlabelled is None:  # nnU-Net's name for it
        unlabelled = next((value for value, name in named.items() if name_key(name) == "ignore"), None)
    structures = {value: name for value, name in named.items() if value != unlabelled}
    structures = structures or find_structures(files, unlabelled)
    if not 0 < len(structures) <= MAX_STRUCTURES:
        raise InputError(
            f"The label maps hold {len(structures)} structures, where 1 to {MAX_STRUCTURES} are needed."
        )
    if min(structures) < 0:
        raise InputError(f"A label is {min(structures)}. If it means not labelled, give it as --unlabelled.")
    unit = "ml" if not files[0].is_picture else "mm2" if in_mm else "px"
    return Segmentation(tuple(structures.values()), tuple(structures), unlabelled, unit)
