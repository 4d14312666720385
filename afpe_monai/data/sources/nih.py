"""NIH ChestX-ray14 as it is downloaded, with NIH-CXR-LT's labels or NIH's own."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from afpe_monai.data.cases import SPLITS, Case, Cohort
from afpe_monai.data.sources.labels import read_flag
from afpe_monai.data.sources.problems import Problems
from afpe_monai.data.sources.splitting import Listed, make_cohort
from afpe_monai.errors import InputError, unknown_name
from afpe_monai.tables import Row, Table, name_key, read_table, read_text
from afpe_monai.tasks import Multilabel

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


def read_nih(folder: Path, *, seed: int, labels: str | None = None) -> Cohort:
    """Read the `labels` "nih-cxr-lt" or "nih-14"; by default the first of them whose tables are there."""
    if labels not in (None, "nih-cxr-lt", "nih-14"):
        raise unknown_name("NIH labels", labels, ("nih-cxr-lt", "nih-14"))
    if labels is None:
        labels = "nih-cxr-lt" if any((folder / name).exists() for name in LT_FILES.values()) else "nih-14"

    problems = Problems()
    read, outputs = (_read_lt, LT_LABELS) if labels == "nih-cxr-lt" else (_read_data_entry, NIH_LABELS)
    listed = read(folder, _Images(folder, problems), problems)
    problems.raise_if_any(folder)
    tables = (
        [folder / name for name in LT_FILES.values()]
        if labels == "nih-cxr-lt"
        else [max(folder.glob(_NIH_FILES))]
    )
    return replace(
        make_cohort(labels, Multilabel(outputs), listed, seed), tables=tuple(tables), grouped_by="patient"
    )


class _Images:
    """The images of either folder layout, each of which one row may claim."""

    def __init__(self, folder: Path, problems: Problems) -> None:
        folder = folder.resolve()
        folders = [path for path in (folder / "images", *folder.glob("images_*/images")) if path.is_dir()]
        self._paths = {path.name.lower(): path for images in sorted(folders) for path in images.iterdir()}
        self._claimed: dict[str, str] = {}
        self._problems = problems
        if not self._paths:
            raise InputError(f"{folder} has no images in images/ or images_001/images/. Unpack them there.")

    def cases(
        self,
        table: Table,
        name_column: str,
        patient_column: str,
        read_target: Callable[[Row], tuple[float, ...]],
    ) -> Iterator[Case]:
        if not table.rows:
            self._problems.append(f"{table.path.name} has no rows. Download it again.")
        for row in table.rows:
            name, where = row[name_column], table.where(row)
            if (path := self._paths.get(name.lower())) is None:
                self._problems.append(f"{where}: there is no image {name!r}. Unpack it or remove the row.")
            elif (first := self._claimed.setdefault(path.name, where)) != where:
                self._problems.append(f"{where}: {name} is listed twice (also {first}). Remove one.")
            if not (patient := row[patient_column]):
                self._problems.append(f"{where}: {patient_column} is empty. Fill it in.")
            with self._problems.collect():
                target = read_target(row)
                if path:
                    # Spreadsheets drop the leading zeros of the patient's number.
                    yield Case(
                        path, target, id=path.name, patient=patient.zfill(8) if patient.isdigit() else patient
                    )


def _read_lt(folder: Path, images: _Images, problems: Problems) -> Listed:
    listed: Listed = []
    for split, name in LT_FILES.items():
        with problems.collect():
            listed += [(split, case) for case in _lt_cases(folder / name, images)]
    return listed


def _lt_cases(path: Path, images: _Images) -> Iterator[Case]:
    table = read_table(path, required=("id", "subj_id", *LT_LABELS))
    columns = [table.column(label) for label in LT_LABELS]

    def read_target(row: Row) -> tuple[float, ...]:
        return tuple([read_flag(table, row, column) for column in columns])

    return images.cases(table, table.column("id"), table.column("subj_id"), read_target)


def _read_data_entry(folder: Path, images: _Images, problems: Problems) -> Listed:
    paths = sorted(folder.glob(_NIH_FILES))
    if not paths:
        raise InputError(
            f"{folder} has no {_NIH_FILES}. Put it, or {LT_FILES['train']} and its two siblings, there."
        )
    table = read_table(paths[-1], required=("Image Index", "Finding Labels", "Patient ID"))
    column = table.column("Finding Labels")

    def read_target(row: Row) -> tuple[float, ...]:
        findings = {name_key(finding): finding for finding in row[column].split("|")}
        for key, finding in findings.items():
            if key not in _NIH_KEYS and key != "nofinding":
                raise InputError(
                    f"{table.where(row)}: {unknown_name('finding', finding, (*NIH_LABELS, 'No Finding'))}"
                )
        return tuple(float(key in findings) for key in _NIH_KEYS)

    cases = list(images.cases(table, table.column("Image Index"), table.column("Patient ID"), read_target))
    if not (test_list := folder / "test_list.txt").exists():
        return [(None, case) for case in cases]
    held_out = set(read_text(test_list).split())
    if cases and not any(case.id in held_out for case in cases):
        problems.append(
            f"{test_list.name} names none of the images in {table.path.name}. Replace or remove it."
        )
    return [("test" if case.id in held_out else "train", case) for case in cases]
