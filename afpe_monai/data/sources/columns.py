"""Opening a manifest, and telling what each of its columns is for."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from afpe_monai.data.cases import Case
from afpe_monai.data.sources.decathlon import listed_images, read_decathlon
from afpe_monai.data.sources.paths import Files, find_as_listed, is_dicom, is_scan_name, portable
from afpe_monai.data.sources.patients import BY_CASE, BY_FOLDER, CASE_COLUMN, PATIENT_COLUMNS
from afpe_monai.data.structures import mask_files
from afpe_monai.errors import InputError
from afpe_monai.tables import Table, is_missing, name_key, read_table

logger = logging.getLogger(__name__)

TARGET_NAMES = ("label", "labels", "class", "target")
_IMAGE_NAMES = (
    *("image", "image_path", "file_path", "path"),
    *("image_file", "file_name", "image_name", "image_index", "image_id"),
)
# The other columns that are not targets, each under the names that it goes by.
_ROLES = {
    "split": ("split", "subset", "partition", "set"),
    "patient": PATIENT_COLUMNS,
    "mask": ("mask",),
    "label": ("mask_label",),
    "spacing": ("spacing",),
    "fold": ("fold",),
}
_SEGMENTATION_NAMES = ("segmentation", "label", "labels", "label_map", "seg", "mask")
_MASK_NAME = re.compile(r"mask|label|segmentation|annotation|truth|(?<![a-z])(segs?|roi|gt)(?![a-z])", re.I)
_SAMPLE_ROWS = 50
# Columns that describe a case rather than its outcome. They are targets only when the user names them.
DESCRIPTIVE = re.compile(
    r"(?i:(patient|subject|case|study|series|image|file|scan)?[ _]?(u?id|index|name|age|sex|gender|date))"
    r"|(?i:notes?|comments?|remarks?|description|site|hospital|scanner|view|fold|frontal/lateral|ap/pa)"
    r"|(?i:patient|subject|unnamed: \d+)|.+(?i:[ _](u?id|notes?|date))|.+[a-z]U?ID"
)


@dataclass(frozen=True)
class Manifest:
    """A table, with its columns by purpose.

    Attributes:
        images: Those that hold a case's images, in order.
        roles: The column for each of `_ROLES` that the table fills.
        free: Those that may be targets.
        cases: One for each row, if they were made in Python.
    """

    table: Table
    images: list[str]
    roles: dict[str, str]
    free: list[str]
    cases: Sequence[Case] = ()


def open_manifest(
    path: Path,
    channels: Sequence[str],
    targets: Sequence[str] = (),
    *,
    labelled: bool,
    label_is_value: bool,
    segmented: bool = False,
    patient_column: str | None = None,
) -> Manifest:
    """Read a manifest's table. A column named in `channels` or `targets` has no other role.

    Args:
        labelled: False where labels are ignored, and so may be missing or wrong.
        label_is_value: Whether a number under `label` is a value in the mask, and not a target.
        segmented: Whether a column names the label maps to learn.
        patient_column: The setting of that name.
    """
    table = _read(path, channels, labelled=labelled, name_classes=not (label_is_value or segmented))
    taken = {table.find(name) for name in targets}
    images = _image_columns(table, channels, taken)
    roles = find_roles(table, {*taken, *images}, patient_column)
    if segmented:  # It sees the whole scan, so a mask is among the unused files.
        roles = {role: column for role, column in roles.items() if role not in ("mask", "label")}
        roles["segmentation"] = _segmentation_column(table, images)
    elif label := _find_first(table, ["label"], {*taken, *images}):
        if any(is_scan_name(row[label]) for row in table.rows):
            roles.setdefault("mask", label)
        elif label_is_value:
            roles.setdefault("label", label)
    others = [column for column in table.columns if column not in (*images, *roles.values())]
    if "split" in roles and not any(row[roles["split"]] for row in table.rows):
        del roles["split"]
    scans = [column for column in others if column not in taken and _names_scans(table, column)]
    _warn_of_unused(table, images, scans, stated=bool(channels))
    free = [
        c
        for c in others
        if c not in scans and name_key(c) != "image" and not CASE_COLUMN.fullmatch(name_key(c))
    ]
    return Manifest(table, images, roles, free)


def find_roles(table: Table, taken: set[str | None], patient_column: str | None) -> dict[str, str]:
    """The column for each of `_ROLES` that the table has, but for those that are `taken`."""
    roles = {role: column for role, names in _ROLES.items() if (column := _find_first(table, names, taken))}
    if patient_column not in (None, BY_CASE, BY_FOLDER):
        roles["patient"] = table.column(str(patient_column))
    return roles


def find_image_columns(path: Path) -> list[str]:
    """The columns of a manifest that name existing scans, masks aside. The one read by default is first."""
    table = _read(Path(path), (), labelled=False, name_classes=False)
    table, usual = replace(table, rows=table.rows[:_SAMPLE_ROWS]), _find_first(table, _IMAGE_NAMES, set())
    columns, seen = [], set[Path]()
    for column in sorted(table.columns, key=lambda column: column != usual):
        names_scans = column == usual or (not _MASK_NAME.search(column) and _names_scans(table, column))
        if names_scans and (new := Files(table, column, search=True).found - seen):
            columns.append(column)
            seen |= new
    return columns


def _read(path: Path, channels: Sequence[str], *, labelled: bool, name_classes: bool) -> Table:
    if path.suffix.lower() == ".json":
        table = read_decathlon(path, labelled=labelled, name_classes=name_classes)
    else:
        table = read_table(path, required=channels, expected=() if channels else _IMAGE_NAMES)
    if not table.rows:
        raise InputError(f"{path} lists no images. Add a row for each.")
    return table


def _image_columns(table: Table, channels: Sequence[str], taken: set[str | None]) -> list[str]:
    if len(columns := list(map(table.column, channels))) > len(set(columns)):
        raise InputError(f"--channels names a column twice: {', '.join(columns)}. Name each once.")
    if len(columns) > 1:
        return columns
    if column := columns[0] if columns else _find_first(table, _IMAGE_NAMES, taken):
        return listed_images(table, column)
    scans = [
        column for column in table.columns if not _MASK_NAME.search(column) and _names_scans(table, column)
    ]
    raise InputError(
        f"{table.path} has no column 'image'. It has: {', '.join(table.columns)}. "
        f"Rename one, or name those that hold the images: {_channels_setting(scans or ['NAME'])}."
    )


def _find_first(table: Table, names: Sequence[str], taken: set[str | None]) -> str | None:
    return next((column for name in names if (column := table.find(name)) and column not in taken), None)


def _segmentation_column(table: Table, images: Sequence[str]) -> str:
    for name in _SEGMENTATION_NAMES:
        if (
            (column := table.find(name))
            and column not in images
            and (name == "segmentation" or _names_scans(table, column))
        ):
            return column
    raise InputError(
        f"{table.path} has no column 'segmentation'. It has: {', '.join(table.columns)}. "
        "Give that name to the one with the label maps to learn."
    )


def names_label_maps(path: Path, targets: Sequence[str] = ()) -> bool:
    """Whether a manifest is for segmentation.

    It is if it has label maps under `segmentation`; or under `label` or a like name, unless the user names
    `targets` or a column is called so; or under `mask`, if it has nothing else to learn.
    """
    table = _read(Path(path), (), labelled=False, name_classes=False)
    found = [name for name in _SEGMENTATION_NAMES if (c := table.find(name)) and _names_scans(table, c)]
    if not found or found[0] == "segmentation":
        return bool(found)
    if targets or any(table.find(name) for name in TARGET_NAMES if name not in found):
        return False
    others = {*table.columns} - {table.find(name) for names in _ROLES.values() for name in names}
    return found[0] != "mask" or all(DESCRIPTIVE.fullmatch(c) or _names_scans(table, c) for c in others)


def _names_scans(table: Table, column: str) -> bool:
    """Whether most of a column's cells are the names of scans, or of DICOM files or folders."""
    names = [portable(row[column]) for row in table.rows if not is_missing(row[column])][:_SAMPLE_ROWS]
    if sum(map(is_scan_name, names)) > len(names) / 2:
        return True
    # Scans are often sorted into a folder for each class or patient, whose name is then no scan's.
    if not any("/" in name for name in names) and (
        name_key(column) in (*TARGET_NAMES, *map(name_key, _ROLES["patient"])) or len(set(names)) < len(names)
    ):
        return False
    paths = filter(None, (find_as_listed(table.path.parent, name) for name in names))
    return sum(is_dicom(path) or bool(mask_files(path)) for path in paths) > len(names) / 2


def _warn_of_unused(table: Table, images: list[str], scans: list[str], *, stated: bool) -> None:
    if not scans:
        return
    message = f"{table.path.name}: the files under {', '.join(scans)} are not used."
    if not stated and (further := [column for column in scans if not _MASK_NAME.search(column)]):
        message += f" To read them as channels, give {_channels_setting([*images, *further])}."
    logger.log(logging.INFO if stated else logging.WARNING, message)


def _channels_setting(columns: Sequence[str]) -> str:
    return f'--channels "[{",".join(map(repr, columns))}]"'
