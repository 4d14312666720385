"""The published data sets, each with the phantoms that stand in for it, found by name or by layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from filelock import FileLock

from afpe_monai.data.cases import Cohort
from afpe_monai.data.phantoms.chest import write_chest_phantoms
from afpe_monai.data.phantoms.echo import write_echo_phantoms
from afpe_monai.data.phantoms.structures import write_structure_phantoms
from afpe_monai.data.phantoms.volumes import shape_phantoms, site_phantoms
from afpe_monai.data.scans import FERET_TASK, MASK, RADIOGRAPH, VIDEO, VOLUME, ScanType
from afpe_monai.data.sources import medmnist
from afpe_monai.data.sources.echonet import read_echonet
from afpe_monai.data.sources.nih import read_nih
from afpe_monai.errors import InputError
from afpe_monai.files import cache_root, writing
from afpe_monai.version import __version__

# Not the run's seed, so that runs with different seeds are scored on the same cases.
PHANTOM_SEED = 0
LISTS = ("dataset.json", "segmentation.csv")  # What a folder of label maps lists them in.


@dataclass(frozen=True)
class Request:
    """The settings that choose among what a source offers, as `load_cohort` describes them."""

    folder: Path
    dataset: str | Sequence[str] | None = None
    download: bool = False
    download_url: str | None = None
    split_seed: int = PHANTOM_SEED


@dataclass(frozen=True)
class Source:
    """A published data set.

    Attributes:
        datasets: Matches the values of the setting `dataset` that it answers to.
        layout: Patterns of files, any of which marks a folder as this source's.
        phantoms: Generates so many cases of the same form.
    """

    name: str
    scan: ScanType
    datasets: str
    layout: tuple[str, ...]
    read: Callable[[Request], Cohort]
    phantoms: Callable[[int], Cohort]

    def lies_in(self, folder: Path) -> bool:
        return any(any(folder.glob(pattern)) for pattern in self.layout)


def find_source(scan: ScanType, folder: Path | None = None, dataset: object = None) -> Source:
    """The source of such scans that lies in `folder` or that `dataset` names, and otherwise the first."""
    present = sources_in(folder) if folder else []
    own = [source for source in SOURCES if source.scan is scan]
    for source in own:
        if source in present or fnmatchcase(str(dataset), source.datasets):
            return source
    if present:
        raise InputError(
            f"{folder} holds {present[0].name}, a data set of {present[0].scan.name}s. "
            f"This bundle reads {scan.name}s."
        )
    return own[0]  # whose reader says what the folder lacks


def sources_in(folder: Path) -> list[Source]:
    return [source for source in SOURCES if source.lies_in(folder)]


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


def _read_nih(request: Request) -> Cohort:
    labels = None if request.dataset is None else str(request.dataset)
    return read_nih(request.folder, seed=request.split_seed, labels=labels)


def _medmnist_files(request: Request) -> list[Path]:
    names = medmnist.data_set_names(request.dataset or "")
    return [medmnist.locate(request.folder, name, request.download, request.download_url) for name in names]


def _written_phantoms(write: Callable[[Path, int, int], None], scan: ScanType, count: int) -> Cohort:
    """Phantoms as files in the source's own layout, so that they pass through its reader."""
    folder = phantom_folder(write, scan.name, count)
    return find_source(scan, folder).read(Request(folder))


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


SOURCES = (
    Source(
        "NIH ChestX-ray14",
        RADIOGRAPH,
        "nih-*",
        ("Data_Entry_2017*.csv", "miccai2023_nih-cxr-lt_labels_*.csv"),
        _read_nih,
        partial(_written_phantoms, write_chest_phantoms, RADIOGRAPH),
    ),
    Source(
        "EchoNet-Dynamic",
        VIDEO,
        "echonet",
        ("FileList.csv",),
        lambda request: read_echonet(request.folder),
        partial(_written_phantoms, write_echo_phantoms, VIDEO),
    ),
    Source(
        "MedMNIST",
        VOLUME,
        "*mnist3d*",
        ("*mnist3d*.npz",),
        lambda request: medmnist.read_classes(_medmnist_files(request)),
        lambda count: site_phantoms(count, PHANTOM_SEED),
    ),
    Source(
        "MedMNIST",
        MASK,
        "*mnist3d*",
        ("*mnist3d*.npz",),
        lambda request: medmnist.read_shapes(_medmnist_files(request), FERET_TASK),
        lambda count: shape_phantoms(count, PHANTOM_SEED, FERET_TASK),
    ),
)
