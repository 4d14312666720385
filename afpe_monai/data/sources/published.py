"""The published data sets: NIH ChestX-ray14, EchoNet-Dynamic and MedMNIST."""

import hashlib
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np
from monai.apps import download_url

from afpe_monai.data.cases import SPLITS, Case, Cohort
from afpe_monai.data.sources.labels import read_flag
from afpe_monai.data.sources.splits import Listed, make_cohort, read_split_name
from afpe_monai.errors import InputError, Problems, caveat, list_problems, unknown_name
from afpe_monai.tables import Row, Table, name_key, read_table, read_text
from afpe_monai.tasks import Multiclass, Multilabel, Regression, Task

NIH_LABELS = (
    "Atelectasis",
    "Cardiomegaly",
    "Consolidation",
    "Edema",
    "Effusion",
    "Emphysema",
    "Fibrosis",
    "Hernia",
    "Infiltration",
    "Mass",
    "Nodule",
    "Pleural Thickening",
    "Pneumonia",
    "Pneumothorax",
)
LT_LABELS = (
    *NIH_LABELS,
    "Pneumoperitoneum",
    "Pneumomediastinum",
    "Subcutaneous Emphysema",
    "Tortuous Aorta",
    "Calcification of the Aorta",
    "No Finding",
)
LT_FILES = {split: f"miccai2023_nih-cxr-lt_labels_{split}.csv" for split in SPLITS}
_NIH_FILES = "Data_Entry_2017*.csv"
_NIH_KEYS = tuple(map(name_key, NIH_LABELS))
# For each set of labels, the columns of the image, of the patient, and of the findings.
_NIH_COLUMNS = {
    "nih-cxr-lt": ("id", "subj_id", *LT_LABELS),
    "nih-14": ("Image Index", "Patient ID", "Finding Labels"),
}

FRAME_SIZE = 112  # Of EchoNet's videos.

# MedMNIST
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


def read_nih(folder: Path, *, seed: int, labels: str | None = None) -> Cohort:
    """Read the `labels` "nih-cxr-lt" or "nih-14"; by default the first of them whose tables are there."""
    tables: dict[str | None, Path] = {split: folder / name for split, name in LT_FILES.items()}
    if labels is None:
        labels = "nih-cxr-lt" if any(map(Path.exists, tables.values())) else "nih-14"
    if labels not in _NIH_COLUMNS:
        raise unknown_name("NIH labels", labels, _NIH_COLUMNS)
    images, problems = _find_images(folder.resolve()), Problems()
    if is_original := labels == "nih-14":
        if not (found := list(folder.glob(_NIH_FILES))):
            raise InputError(
                f"{folder} has no {_NIH_FILES}. Put it, or {LT_FILES['train']} and its two siblings, there."
            )
        tables = {None: max(found)}
    listed: Listed = []
    claimed: dict[Path, str] = {}
    for split, path in tables.items():
        with problems.collect():
            listed += [(split, case) for case in _nih_cases(path, labels, images, claimed, problems)]
    if is_original and (test_list := folder / "test_list.txt").exists():
        held_out = set(read_text(test_list).split())
        listed = [("test" if case.id in held_out else "train", case) for _, case in listed]
        if listed and "test" not in dict(listed):
            table = tables[None].name
            problems.append(f"{test_list.name} names none of the images in {table}. Replace or remove it.")
    problems.raise_if_any(folder)
    cohort = make_cohort(labels, Multilabel(NIH_LABELS if is_original else LT_LABELS), listed, seed)
    return replace(cohort, tables=tuple(tables.values()), grouped_by="patient")


def _find_images(folder: Path) -> dict[str, Path]:
    """The images of either folder layout, by their names in lower case."""
    folders = filter(Path.is_dir, (folder / "images", *folder.glob("images_*/images")))
    if not (images := {path.name.lower(): path for each in sorted(folders) for path in each.iterdir()}):
        raise InputError(f"{folder} has no images in images/ or images_001/images/. Unpack them there.")
    return images


def _nih_cases(
    path: Path, labels: str, images: dict[str, Path], claimed: dict[Path, str], problems: Problems
) -> Iterator[Case]:
    """The cases of one table. `claimed` has the row of each image that was listed before."""
    table = read_table(path, required=_NIH_COLUMNS[labels])
    name_column, patient_column, *columns = map(table.column, _NIH_COLUMNS[labels])
    if not table.rows:
        problems.append(f"{path.name} has no rows. Download it again.")
    for row in table.rows:
        name, where = row[name_column], table.where(row)
        if (image := images.get(name.lower())) is None:
            problems.append(f"{where}: there is no image {name!r}. Unpack it or remove the row.")
        elif (first := claimed.setdefault(image, where)) != where:
            problems.append(f"{where}: {name} is listed twice (also {first}). Remove one.")
        if not (patient := row[patient_column]):
            problems.append(f"{where}: {patient_column} is empty. Fill it in.")
        with problems.collect():
            if labels == "nih-14":
                target = _listed_findings(row[columns[0]], where)
            else:
                target = tuple(read_flag(table, row, column) for column in columns)
            if image:  # Spreadsheets drop the leading zeros of the patient's number.
                yield Case(image, target, patient.zfill(8) if patient.isdigit() else patient, id=image.name)


def _listed_findings(cell: str, where: str) -> tuple[float, ...]:
    findings = {name_key(finding): finding for finding in cell.split("|")}
    for key, finding in findings.items():
        if key not in _NIH_KEYS and key != "nofinding":
            raise InputError(f"{where}: {unknown_name('finding', finding, (*NIH_LABELS, 'No Finding'))}")
    return tuple(float(key in findings) for key in _NIH_KEYS)


def read_echonet(folder: Path) -> Cohort:
    """Read the listed split. Each row that cannot be used is left out, and logged with its reason."""
    table = read_table(folder / "FileList.csv", required=("FileName", "EF", "Split"))
    name_column, ef_column, split_column = (table.column(name) for name in ("FileName", "EF", "Split"))
    size_columns = [column for name in ("FrameHeight", "FrameWidth") if (column := table.find(name))]
    if not (folder / "Videos").is_dir():
        raise InputError(f"{folder} has no folder Videos. Put it beside FileList.csv.")
    videos = {_key(path.name): path for path in sorted((folder.resolve() / "Videos").iterdir())}

    splits: dict[str, list[Case]] = {split: [] for split in SPLITS}
    lines: dict[Path, int] = {}
    problems, left_out = Problems(), []
    for row in table.rows:
        name = row[name_column]
        video = videos.get(_key(PureWindowsPath(name).name))
        if video and lines.setdefault(video, row.line) != row.line:
            problems.append(
                f"{table.where(row)}: {name} is listed twice (also at {lines[video]}). Remove one."
            )
        try:
            if video is None:
                raise InputError(f"{table.where(row)}: there is no such video in Videos.")
            _check_size(table, row, size_columns)
            case = Case(video, (_read_ef(table, row, ef_column),), id=video.name)
            splits[read_split_name(table, row, split_column)].append(case)
        except InputError as error:
            left_out.append(f"{name} ({error})")

    values = [value for cases in splits.values() for case in cases for value in case.target or ()]
    if not values:
        problems += ["No row can be used.", *left_out]
    elif max(values) <= 1:
        problems.append(f"{ef_column} is never above 1. Give it in percent, such as 55.2.")
    if problems:
        raise InputError(list_problems(f"{table.path} cannot be used:", problems))
    if left_out:
        caveat(f"Left out {len(left_out)} of {len(table.rows)} rows.", "\n  ".join(["", *left_out]))
    return Cohort("echonet", Regression(("ef",)), splits, tables=(table.path,))


def _key(name: str) -> str:
    return name.lower().removesuffix(".avi")


def _check_size(table: Table, row: Row, columns: list[str]) -> None:
    if any(table.number(row, column) != FRAME_SIZE for column in columns):
        size = "x".join(row[column] or "?" for column in columns)
        raise InputError(f"{table.where(row)}: listed as {size}, not {FRAME_SIZE}x{FRAME_SIZE}.")


def _read_ef(table: Table, row: Row, column: str) -> float:
    if not 0 < (ef := table.number(row, column)) <= 100:
        raise InputError(f"{table.where(row)}: {column} {row[column]!r} is not a percentage above 0.")
    return ef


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
        hint = f"set --dataset to one of: {present}" if present else "list your own files with --manifest"
        raise InputError(f"{folder} has no {file.name}. Add --download True, or {hint}.")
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
