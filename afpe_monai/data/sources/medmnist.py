"""MedMNIST's 3D data sets: one npz file each, with `{train,val,test}_{images,labels}`."""

import hashlib
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from monai.apps import download_url

from afpe_monai.data.cases import SPLITS, Case, Cohort
from afpe_monai.data.sources.problems import caveat
from afpe_monai.errors import InputError
from afpe_monai.tasks import Multiclass, Task

OFFICIAL_URL = "https://zenodo.org/records/10519652/files/{name}.npz?download=1"
OFFICIAL_MD5 = {
    "adrenalmnist3d": "bbd3c5a5576322bc4cdfea780653b1ce",
    "adrenalmnist3d_64": "17721accfe9fb005146a47d33bc54b2f",
    "organmnist3d": "a0c5a1ff56af4f155c46d46fbb45a2fe",
    "organmnist3d_64": "58a2205adf14a9d0a189cb06dc78bf10",
    "vesselmnist3d": "b41fd4f7e7e2feedddb201585ecafa1b",
    "vesselmnist3d_64": "6bb274a8846e1097066dcd64e2c4520f",
}
CLASS_NAMES = {
    "adrenalmnist3d": ("normal", "hyperplasia"),
    "fracturemnist3d": ("buckle", "nondisplaced", "displaced"),
    "nodulemnist3d": ("benign", "malignant"),
    "organmnist3d": (
        *("liver", "kidney-right", "kidney-left", "femur-right", "femur-left", "bladder"),
        *("heart", "lung-right", "lung-left", "spleen", "pancreas"),
    ),
    "synapsemnist3d": ("inhibitory", "excitatory"),
    "vesselmnist3d": ("vessel", "aneurysm"),
}
# The files carry no spacing. The paper takes a voxel of the 64³ files to be 1 mm.
EXTENT_MM = 64.0
MAX_CLASSES = 1000


def data_set_names(dataset: str | Sequence[str]) -> list[str]:
    names = dataset.split(",") if isinstance(dataset, str) else dataset
    return [str(name).strip().removesuffix(".npz") for name in names]


def edge_length(dataset: str) -> int:
    """Voxels along each side of the volumes of a MedMNIST data set, going by its name."""
    return 64 if data_set_names(dataset)[0].endswith("_64") else 28


def read_classes(files: Sequence[Path]) -> Cohort:
    """The volumes of one file, with their classes."""
    if len(files) > 1:
        raise InputError("A classifier trains on one MedMNIST file at a time. Name one dataset.")
    file = files[0]
    labels = {split: _read_array(file, f"{split}_labels") for split in SPLITS}
    every = np.concatenate([values.ravel() for values in labels.values()])
    names = CLASS_NAMES.get(file.stem.lower().removesuffix("_64"))
    if not np.isin(every, np.arange(len(names) if names else MAX_CLASSES)).all():
        raise InputError(f"{file} has labels that are not this data set's class numbers.")
    names = names or tuple(map(str, range(int(every.max(initial=0)) + 1)))
    one_hot = [tuple(row) for row in np.eye(len(names)).tolist()]
    splits = {}
    for split, values in labels.items():
        cases = read_split(file, split)
        if values.size != len(cases):
            raise InputError(f"{file} has {len(cases)} {split} images but labels of shape {values.shape}.")
        splits[split] = [
            replace(case, target=one_hot[int(values.flat[row])]) for row, case in enumerate(cases)
        ]
    return Cohort(file.stem, Multiclass(names), splits)


def read_shapes(files: Sequence[Path], task: Task) -> Cohort:
    """The masks of one or more files, without targets. With several files, ids start with the file's name."""
    splits: dict[str, list[Case]] = {split: [] for split in SPLITS}
    for file in files:
        prefix = f"{file.stem}#" if len(files) > 1 else ""
        for split in SPLITS:
            cases = read_split(file, split)
            if cases and len(np.unique(np.asarray(cases[0].scan))) > 2:
                raise InputError(f"{file} holds images, not masks. Use adrenalmnist3d or vesselmnist3d.")
            splits[split] += [replace(case, id=prefix + case.id) for case in cases]
    return Cohort(",".join(file.stem for file in files), task, splits)


def read_split(file: Path, split: str) -> list[Case]:
    volumes = _read_array(file, f"{split}_images")
    if volumes.ndim != 4 or 0 in volumes.shape[1:]:
        raise InputError(f"{file} holds images of shape {volumes.shape[1:]}, not volumes. Use a 3D data set.")
    spacing = tuple(EXTENT_MM / count for count in volumes.shape[1:])
    return [Case(volume, id=str(row), spacing=spacing) for row, volume in enumerate(volumes)]


def holds_splits(file: Path) -> bool:
    """Whether `file` is laid out like MedMNIST's."""
    try:
        with zipfile.ZipFile(file) as archive:
            return "test_images.npy" in archive.namelist()
    except Exception:  # as in `_read_array`
        return False


def locate(folder: Path, name: str, download: bool = False, url: str | None = None) -> Path:
    """The file of the data set `name` in `folder`, fetched first if it is missing and `download` is set."""
    file = folder / f"{name}.npz"
    if file.is_file():
        with file.open("rb") as stream:
            md5 = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
        if md5 != OFFICIAL_MD5.get(name, md5) and holds_splits(file):
            caveat(f"{file.name} is not the official file (its md5 differs).", "Using it as it is.")
    elif download:
        _download(file, (url or OFFICIAL_URL).replace("{name}", name))
    else:
        present = ", ".join(sorted(other.stem for other in folder.glob("*.npz")))
        mend = f"set --dataset to one of: {present}" if present else "list your own files with --manifest"
        raise InputError(f"{folder} has no {file.name}. Add --download True, or {mend}.")
    return file


def _download(file: Path, url: str) -> None:
    if file.stem not in OFFICIAL_MD5:
        raise InputError(f"No checksum is known for {file.name}. Fetch {url} yourself, into {file.parent}.")
    try:
        download_url(url, file, hash_val=OFFICIAL_MD5[file.stem], hash_type="md5")
    except (OSError, RuntimeError, ValueError) as error:
        cause = "its checksum is wrong" if "md5" in str(error) else str(error).splitlines()[0]
        raise InputError(
            f"Could not download {url}: {cause}. Try again, or put the file in place."
        ) from error


def _read_array(file: Path, key: str) -> np.ndarray:
    try:
        with zipfile.ZipFile(file) as archive, archive.open(f"{key}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)
    except KeyError as error:
        raise InputError(f"{file} has no {key}, so it is not a MedMNIST file.") from error
    except Exception as error:  # zipfile, zlib and NumPy raise many kinds for a damaged file
        raise InputError(f"{file} is damaged or cut short. Delete it and add --download True.") from error
