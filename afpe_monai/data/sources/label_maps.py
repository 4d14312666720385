"""Scans with label maps to learn: a manifest, a Decathlon or nnU-Net folder, or phantoms."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from afpe_monai.data.cases import Cohort
from afpe_monai.data.folds import hold_out
from afpe_monai.data.phantoms.structures import STRUCTURES, write_structure_phantoms
from afpe_monai.data.sources.decathlon import listed_modalities
from afpe_monai.data.sources.manifest import read_segmented
from afpe_monai.data.sources.problems import with_caveats
from afpe_monai.data.sources.registry import phantom_folder
from afpe_monai.data.sources.splitting import for_evaluation, note_leaks, split_by_patient, with_saved_split
from afpe_monai.data.structures import measure_structures
from afpe_monai.errors import InputError
from afpe_monai.files import read_json
from afpe_monai.tasks.segmentation import Segmentation

logger = logging.getLogger(__name__)

LISTS = ("dataset.json", "segmentation.csv")


@with_caveats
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
    patient_column: str | None = None,
    evaluating: bool = False,
    learned_file: Path | None = None,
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
    table, listed = read_segmented(path, channels, patient_column)
    found, cases = measure_structures(
        [case for _, case in listed],
        path,
        task=task,
        structures=structures,
        listed=_listed_structures(path),
        unlabelled=unlabelled,
        pixel_size=pixel_size,
    )
    listed = [(split, case) for (split, _), case in zip(listed, cases, strict=True)]
    name = "phantoms" if synthetic else path.resolve().parent.name if path.name in LISTS else path.stem
    column, trained = table.roles.get("group"), task is not None
    cohort = split_by_patient(name, found, listed, split_seed, column, patient_column, trained=trained)
    cohort = replace(
        cohort, tables=(path,), synthetic=synthetic, modalities=listed_modalities(path, table.images)
    )
    cohort = hold_out(cohort, fold, split_seed)
    if evaluating and not synthetic:
        cohort = for_evaluation(cohort, split_file, learned_file)
    else:
        cohort = with_saved_split(cohort, split_file, split_seed)
    return note_leaks(cohort)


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
