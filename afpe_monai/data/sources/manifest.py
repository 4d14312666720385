"""A user's own data, listed in a CSV or a Decathlon-style JSON file."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.sources.decathlon import read_decathlon
from afpe_monai.data.sources.problems import Problems
from afpe_monai.data.sources.splitting import make_cohort, read_split_name
from afpe_monai.data.sources.targets import find_targets
from afpe_monai.errors import InputError
from afpe_monai.tables import Row, Table, is_missing, read_table
from afpe_monai.tasks import Regression, Task

logger = logging.getLogger(__name__)

# The columns that are not targets, each under the names that it goes by.
_ROLES = {
    "image": ("image",),
    "split": ("split", "subset", "partition", "set"),
    # Beside a patient's own column, "group" is more likely a study's arm or a diagnosis.
    "group": (
        *("patient_id", "patient", "patient_no", "patient_no.", "patient_number", "mrn"),
        *("subject_id", "subject", "subj_id", "participant_id", "pid", "group"),
    ),
    "mask": ("mask",),
    "label": ("mask_label",),
    "spacing": ("spacing",),
}
_FEW_PATIENTS = 10
_FILE_NAME = re.compile(r".+\.(nii|nii\.gz|npy|npz|nrrd|mha|mhd|dcm|png|tiff?)", re.IGNORECASE)


def read_manifest(
    path: Path,
    *,
    default_kind: str,
    seed: int,
    targets: Sequence[str] | None = None,
    task: Task | str | None = None,
    needs_targets: bool = True,
) -> Cohort:
    """Read a manifest (see docs/own-data.md) without opening any image.

    Args:
        path: A CSV, or a Decathlon-style `.json`.
        default_kind: The kind of task to take where the targets fit several.
        seed: Seeds whatever part of the split the manifest leaves open.
        targets: The columns to predict, where that is not clear.
        task: The kind of task; or a trained bundle's task, to read the targets in its order.
        needs_targets: False where the caller computes the targets itself.
    """
    if path.suffix.lower() == ".json":
        table = read_decathlon(path, name_classes=needs_targets)
    else:
        table = read_table(path, required=["image"])
    if not table.rows:
        raise InputError(f"{path} lists no images. Add a row for each.")
    targets = [targets] if isinstance(targets, str) else targets
    roles = _find_roles(table, targets or (), needs_targets)
    read_path = partial(_read_path, folder=path.parent.resolve())
    readers: dict[str, Callable[[Table, Row, str], Any]] = {
        "image": read_path,
        "split": read_split_name,
        "group": lambda _, row, column: None if is_missing(row[column]) else row[column],
        "mask": read_path,
        "label": _read_mask_label,
        "spacing": _read_spacing,
    }

    problems = Problems()
    chosen = None
    if needs_targets:
        with problems.collect():
            free = [column for column in table.columns if column not in roles.values()]
            chosen = find_targets(table, free, targets, default_kind, task)

    listed = []
    lines: dict[tuple[Any, ...], int] = {}
    for row, name in zip(table.rows, _names(table, roles), strict=True):
        fields: dict[str, Any] = {}
        for role, column in roles.items():
            with problems.collect():
                omitted = not row[column] and role not in ("image", "split")
                fields[role] = None if omitted else readers[role](table, row, column)
        with problems.collect():
            fields["target"] = chosen.read(table, row) if chosen else None
        if len(fields) <= len(roles):  # A cell could not be read.
            continue
        split = fields.pop("split", None)
        case = Case(id=name, **fields)
        case = case if case.label is None else replace(case, id=f"{name}#{case.label}")
        if (first := lines.setdefault((case.image, case.mask, case.label), row.line)) != row.line:
            problems.append(f"{table.where(row)}: {case.id} is listed twice (also at {first}). Remove one.")
        listed.append((split, case))
    problems.raise_if_any(path)

    if "group" in roles:
        _describe_patients(path, roles["group"], [case.group for _, case in listed])
    elif "split" not in roles:
        logger.warning(
            "%s has no column patient_id, so each row is split as a patient of its own.", path.name
        )
    return make_cohort(path.stem, chosen.task if chosen else Regression(()), listed, seed)


def _describe_patients(path: Path, column: str, patients: Sequence[str | None]) -> None:
    count, unknown = len(set(patients) - {None}), patients.count(None)
    if unknown:
        logger.warning("%s: %d rows have no %s; each counts as its own patient.", path.name, unknown, column)
    if count < _FEW_PATIENTS <= (len(patients) - unknown) / 2:
        logger.warning(
            "%s: %s has only %d value(s), and each is taken as a patient. If they are not, rename it.",
            *(path.name, column, count),
        )
    else:
        logger.info("%s: %d patients, by the column %r.", path.name, count, column)


def _find_roles(table: Table, targets: Sequence[str], needs_targets: bool) -> dict[str, str]:
    """The column for each role that the table fills. A column named as a target has no other role."""
    taken = {table.find(name) for name in targets}
    roles = {"image": table.column("image")}
    for role, names in _ROLES.items():
        if found := [column for name in names if (column := table.find(name)) and column not in taken]:
            roles[role] = found[0]
    if (label := table.find("label")) and label not in taken:
        if any(_FILE_NAME.fullmatch(row[label]) for row in table.rows):
            roles.setdefault("mask", label)
        elif not needs_targets:
            roles.setdefault("label", label)
    if "split" in roles and not any(row[roles["split"]] for row in table.rows):
        del roles["split"]
    return roles


def _names(table: Table, roles: dict[str, str]) -> list[str]:
    """Each row's image as listed, followed by its mask where one image has several."""
    images = [unicodedata.normalize("NFC", _portable(row[roles["image"]])) for row in table.rows]
    masks = [_portable(row[roles["mask"]]) if "mask" in roles else "" for row in table.rows]
    masks_of = defaultdict(set)
    for image, mask in zip(images, masks, strict=True):
        masks_of[image].add(mask)
    return [f"{i}#{m}" if m and len(masks_of[i]) > 1 else i for i, m in zip(images, masks, strict=True)]


def _portable(text: str) -> str:
    return str(PurePosixPath(text.replace("\\", "/"))) if text else ""


def _read_path(table: Table, row: Row, column: str, folder: Path) -> Path:
    if not row[column]:
        raise InputError(f"{table.where(row)}: {column} is empty. Fill it in or remove the row.")
    name = _portable(row[column])
    # macOS and other systems spell accents in file names differently.
    for spelling in (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)):
        path = folder / spelling
        with suppress(OSError, ValueError):
            if path.exists():
                return path.parent.resolve() / path.name  # A link keeps its name, which tells the format.
    raise InputError(f"{table.where(row)}: cannot find the {column} {folder / name}. Correct the path.")


def _read_mask_label(table: Table, row: Row, column: str) -> int | None:
    if is_missing(row[column]):
        return None
    value = table.number(row, column)
    if not value.is_integer() or value < 1:
        raise InputError(f"{table.where(row)}: {column} is {row[column]!r}. Write a whole number from 1 up.")
    return int(value)


def _read_spacing(table: Table, row: Row, column: str) -> tuple[float, ...] | None:
    if is_missing(row[column]):
        return None
    text = row[column].lower().replace("mm", " ").strip("[]() ")
    parts = re.split(r",\s+|[\sx×;\\]+", text)
    if len(parts) == 1 and ("." in text or text.count(",") == 2):
        parts = text.split(",")
    one_or_two = re.fullmatch(r"[1-9]\d*,\d+", text)
    if (
        not one_or_two
        and len(parts) <= 3
        and all(re.fullmatch(r"\d*[.,]?\d+(e[-+]?\d\d?)?", part) for part in parts)
    ):
        spacing = tuple(float(part.replace(",", ".")) for part in parts)
        if min(spacing) > 0:
            return spacing
    raise InputError(
        f"{table.where(row)}: {column} is {row[column]!r}. Write mm per axis, such as 0.7 0.7 3."
    )
