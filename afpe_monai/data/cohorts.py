"""Choosing a bundle's data from its settings: a manifest, a published data set, or phantoms."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from afpe_monai.data.cases import Cohort
from afpe_monai.data.phantoms.chest import write_chest_phantoms
from afpe_monai.data.phantoms.echo import write_echo_phantoms
from afpe_monai.data.phantoms.volumes import shape_phantoms, site_phantoms
from afpe_monai.data.sources import medmnist
from afpe_monai.data.sources.echonet import read_echonet
from afpe_monai.data.sources.manifest import read_manifest
from afpe_monai.data.sources.nih import read_nih
from afpe_monai.data.sources.splitting import apply_split
from afpe_monai.data.transforms.loading import ScanKind
from afpe_monai.errors import InputError
from afpe_monai.files import cache_root
from afpe_monai.task import Task, TaskKind
from afpe_monai.version import __version__

logger = logging.getLogger(__name__)

FERET_TASK = Task("regression", ("min", "max"))
USUAL_TASK: dict[ScanKind, TaskKind] = {
    "radiograph": "multilabel",
    "volume": "multiclass",
    "video": "regression",
    "mask": "regression",
}
# Not the run's seed, so that runs with different seeds are scored on the same cases.
PHANTOM_SEED = 0


def load_cohort(
    kind: ScanKind,
    dataset_dir: Path | None = None,
    manifest: Path | None = None,
    dataset: str | Sequence[str] | None = None,
    *,
    targets: Sequence[str] | None = None,
    download: bool = False,
    download_url: str | None = None,
    phantoms: int = 0,
    split_seed: int = 0,
    task: Task | None = None,
    split_file: Path | None = None,
) -> Cohort:
    """The labelled data that the settings name.

    Args:
        kind: What the bundle reads, which also decides the published data set and the phantoms.
        dataset_dir: The folder of the published data set.
        manifest: A list of the user's own files, which takes precedence.
        dataset: Which MedMNIST files, or which NIH label table.
        targets: The manifest's target columns, where they are not evident.
        download: Fetch a missing MedMNIST file.
        download_url: A mirror to fetch it from, with `{name}` for the data set's name.
        phantoms: How many phantoms to generate when no data is named. With 0, that is an error.
        split_seed: Seeds the split of data that brings none.
        task: The task of a trained network, which the data must fit.
        split_file: The split that training saved, which replaces a generated one.
    """
    if manifest is not None:
        cohort = _own_data(kind, Path(manifest), targets, split_seed, task)
    elif dataset_dir is not None:
        cohort = _published_data(kind, Path(dataset_dir), dataset, download, download_url, split_seed)
    elif download:
        raise InputError("--download needs --dataset_dir, the folder to download into.")
    elif phantoms:
        logger.warning(
            "SYNTHETIC DATA: without --dataset_dir, this run uses %d generated phantoms.", phantoms
        )
        cohort = replace(_phantoms(kind, phantoms), name="phantoms", synthetic=True)
    else:
        raise InputError("Name the data to score: give --dataset_dir or --manifest.")
    if task is not None and cohort.task != task:
        raise InputError(
            f"The weights predict {', '.join(task.outputs)}, but {cohort.name} has "
            f"{', '.join(cohort.task.outputs)}. Name the data that they were trained for."
        )
    if cohort.generated_split and split_file is not None:
        if Path(split_file).is_file():
            return apply_split(cohort, Path(split_file))
        logger.info("The split of %s is generated. To score every case, add --split all.", cohort.name)
    return cohort


def _own_data(
    kind: ScanKind, manifest: Path, targets: Sequence[str] | None, seed: int, task: Task | None
) -> Cohort:
    if kind == "mask":
        cohort = read_manifest(manifest, default_kind="regression", seed=seed, needs_targets=False)
        splits = {
            split: [replace(case, image=case.mask or case.image, mask=None) for case in cases]
            for split, cases in cohort.splits.items()
        }
        return replace(cohort, task=FERET_TASK, splits=splits)
    return read_manifest(manifest, default_kind=USUAL_TASK[kind], seed=seed, targets=targets, task=task)


def _published_data(
    kind: ScanKind,
    folder: Path,
    dataset: str | Sequence[str] | None,
    download: bool,
    url: str | None,
    seed: int,
) -> Cohort:
    if folder.is_file():
        raise InputError(f"dataset_dir {folder} is a file. Give its folder, or pass a list as --manifest.")
    if not folder.is_dir() and not download:
        raise InputError(f"dataset_dir {folder} does not exist. Give the folder that holds the data.")
    if kind == "radiograph":
        return read_nih(folder, seed=seed, labels=None if dataset is None else str(dataset))
    if kind == "video":
        return read_echonet(folder)
    files = [medmnist.locate(folder, name, download, url) for name in medmnist.data_set_names(dataset or "")]
    return medmnist.read_classes(files) if kind == "volume" else medmnist.read_shapes(files, FERET_TASK)


def _phantoms(kind: ScanKind, count: int) -> Cohort:
    match kind:
        case "radiograph":
            return read_nih(_phantom_folder(write_chest_phantoms, kind, count), seed=PHANTOM_SEED)
        case "video":
            return read_echonet(_phantom_folder(write_echo_phantoms, kind, count))
        case "volume":
            return site_phantoms(count, PHANTOM_SEED)
        case "mask":
            return shape_phantoms(count, PHANTOM_SEED, FERET_TASK)


def _phantom_folder(write: Callable[[Path, int, int], None], kind: ScanKind, count: int) -> Path:
    folder = cache_root() / "phantoms" / f"{kind}-{count}-{__version__}"
    folder.mkdir(parents=True, exist_ok=True)
    complete = folder / "SYNTHETIC"
    with FileLock(folder.with_name(f"{folder.name}.lock")):
        if not complete.exists():
            write(folder, count, PHANTOM_SEED)
            complete.touch()
    return folder
