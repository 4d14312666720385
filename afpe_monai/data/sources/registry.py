"""The published data sets, each with the phantoms that stand in for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from filelock import FileLock

from afpe_monai.data.cases import Cohort
from afpe_monai.data.phantoms import (
    shape_phantoms,
    site_phantoms,
    write_chest_phantoms,
    write_echo_phantoms,
    write_structure_phantoms,
)
from afpe_monai.data.scan_types import RADIOGRAPH, VIDEO, VOLUME, ScanType
from afpe_monai.data.sources import published
from afpe_monai.errors import InputError
from afpe_monai.files import cache_root, writing
from afpe_monai.version import __version__

# Not the run's seed, so that runs with different seeds are scored on the same cases.
PHANTOM_SEED = 0
LISTS = ("dataset.json", "segmentation.csv")  # What a folder of label maps lists them in.


@dataclass(frozen=True)
class Published:
    """A published data set, with the patterns of files, any of which marks a folder as holding it."""

    name: str
    scan: ScanType
    layout: tuple[str, ...]


SOURCES = (
    Published("NIH ChestX-ray14", RADIOGRAPH, ("Data_Entry_2017*.csv", "miccai2023_nih-cxr-lt_labels_*.csv")),
    Published("EchoNet-Dynamic", VIDEO, ("FileList.csv",)),
    Published("MedMNIST", VOLUME, ("*mnist3d*.npz",)),
)


def sources_in(folder: Path) -> list[Published]:
    return [source for source in SOURCES if any(any(folder.glob(pattern)) for pattern in source.layout)]


def read_published(
    scan: ScanType,
    folder: Path,
    dataset: str | Sequence[str] | None,
    download: bool,
    url: str | None,
    seed: int,
) -> Cohort:
    """The data set of such scans in `folder`. The arguments are `load_cohort`'s."""
    if folder.is_file():
        raise InputError(f"dataset_dir {folder} is a file. Give its folder, or pass a list as --manifest.")
    if not folder.is_dir() and not download:
        raise InputError(f"dataset_dir {folder} does not exist. Give the folder that holds the data.")
    present = sources_in(folder)
    if present and not download and all(source.scan.files != scan.files for source in present):
        raise InputError(
            f"{folder} holds {present[0].name}, a data set of {present[0].scan.name}s. "
            f"This bundle reads {scan.name}s."
        )
    if scan is RADIOGRAPH:
        return published.read_nih(folder, seed=seed, labels=None if dataset is None else str(dataset))
    if scan is VIDEO:
        return published.read_echonet(folder)
    files = [
        published.locate(folder, name, download, url) for name in published.data_set_names(dataset or "")
    ]
    return published.read_shapes(files, scan.measured) if scan.measured else published.read_classes(files)


def read_phantoms(scan: ScanType, count: int) -> Cohort:
    """What stands in for the data set of such scans. Files have its layout, and pass through its reader."""
    if scan.measured:
        return shape_phantoms(count, PHANTOM_SEED, scan.measured)
    if scan is VOLUME:
        return site_phantoms(count, PHANTOM_SEED)
    folder = phantom_folder(write_echo_phantoms if scan is VIDEO else write_chest_phantoms, scan.name, count)
    return replace(read_published(scan, folder, None, False, None, PHANTOM_SEED), name="phantoms")


def find_list(folder: Path) -> Path:
    """The one of `LISTS` that `folder` has."""
    for name in LISTS:
        if (folder / name).is_file():
            return folder / name
    raise InputError(
        f"dataset_dir {folder} is no folder with a dataset.json, as the Decathlon's and nnU-Net's are. "
        "List your files in a --manifest with the columns image and segmentation."
    )


def structure_phantoms(count: int, spatial_dims: int) -> Path:
    """The folder of generated scans with label maps."""
    write = partial(write_structure_phantoms, spatial_dims=spatial_dims)
    return phantom_folder(write, f"structures{spatial_dims}d", count)


def phantom_folder(write: Callable[[Path, int, int], None], name: str, count: int) -> Path:
    folder = cache_root() / "phantoms" / f"{name}-{count}-{__version__}"
    complete = folder / "SYNTHETIC"
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f"{folder.name}.lock")):
            if not complete.exists():
                write(folder, count, PHANTOM_SEED)
                complete.touch()
    return folder
