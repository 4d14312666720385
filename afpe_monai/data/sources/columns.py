"""Finding what each column of a manifest means, and the files that its cells name."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from afpe_monai.data.cases import Case, as_cell
from afpe_monai.data.readers import formats
from afpe_monai.data.sources.decathlon import listed_images, read_decathlon
from afpe_monai.data.sources.patients import BY_CASE, BY_FOLDER, CASE_COLUMN, PATIENT_COLUMNS
from afpe_monai.errors import InputError, Problems, caveat
from afpe_monai.tables import Row, Table, is_missing, name_key, read_table

logger = logging.getLogger(__name__)

TARGET_NAMES = ("label", "labels", "class", "target")
UNLABELLED_NAMES = ("unlabelled", "unlabeled")  # The structures that a case's label map leaves out.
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
        series: The series in each of `images`, if those hold series.
        covariates: The columns that a network reads.
    """

    table: Table
    images: list[str]
    roles: dict[str, str]
    free: list[str]
    cases: Sequence[Case] = ()
    series: Sequence[str] = ()
    covariates: Sequence[str] = ()


def open_manifest(
    path: Path,
    channels: Sequence[str],
    targets: Sequence[str] = (),
    *,
    labelled: bool,
    label_is_value: bool,
    segmented: bool = False,
    patient_column: str | None = None,
    series: Sequence[str] = (),
    covariates: Sequence[str] = (),
    segmenter_table: Path | None = None,
) -> Manifest:
    """Read a manifest's table. A column named in `channels` or `targets` has no other role.

    Args:
        labelled: False where labels are ignored, and so may be missing or wrong.
        label_is_value: Whether a number under `label` is a value in the mask, and not a target.
        segmented: Whether a column names the label maps to learn.
        patient_column, series, covariates: The settings of those names. If no series is a column, the
            images are studies.
        segmenter_table: A segmenter's predictions.csv, which adds columns.
    """
    for setting, names in (("series", series), ("covariates", covariates)):
        if len(set(map(name_key, names))) < len(names):
            raise InputError(f"--{setting} names one twice: {', '.join(names)}. Name each once.")
    if series and channels:
        raise InputError("Give --series, which keep their own grids, or --channels, but not both.")
    name_classes = not (label_is_value or segmented)
    table = _read(path, channels, labelled=labelled, name_classes=name_classes, series=series)
    taken = {table.find(name) for name in targets}
    listed = [name for name in series if table.find(name)]
    if series and not listed and not _find_first(table, _IMAGE_NAMES, taken):
        raise InputError(
            f"{path} has no column for the series {', '.join(series)}, and no column 'image' of studies' "
            f"folders. It has: {', '.join(table.columns)}."
        )
    images = list(map(table.column, listed)) or _image_columns(table, channels, taken)
    own = len(table.columns)
    table = _with_segmenter(table, images, segmenter_table, strict=labelled) if segmenter_table else table
    added = table.columns[own:]
    roles = find_roles(table, {*taken, *images}, patient_column)
    if segmented:  # It sees the whole scan, so a mask is among the unused files.
        roles = {role: column for role, column in roles.items() if role not in ("mask", "label")}
        roles["segmentation"] = _segmentation_column(table, images)
    elif label := _find_first(table, ["label"], {*taken, *images}):
        if any(formats.is_scan_name(row[label]) for row in table.rows):
            roles.setdefault("mask", label)
        elif label_is_value:
            roles.setdefault("label", label)
    others = [column for column in table.columns if column not in (*images, *roles.values())]
    if "split" in roles and not any(row[roles["split"]] for row in table.rows):
        del roles["split"]
    scans = [column for column in others if column not in taken and _names_scans(table, column)]
    _warn_of_unused(table, images, scans, stated=bool(channels or series))
    read = list(map(table.column, covariates))
    for column in read:
        if column in taken or (labelled and not targets and name_key(column) in TARGET_NAMES):
            raise InputError(f"The covariate {column} gives the target away: it is the target. Leave it out.")
        if column not in others or column in scans:
            raise InputError(f"{column} names a case's files, patient or split, so it is no covariate.")
    free = [
        c
        for c in others
        if c not in (*scans, *read, *added)
        and name_key(c) != "image"
        and not CASE_COLUMN.fullmatch(name_key(c))
    ]
    return Manifest(table, images, roles, free, series=listed, covariates=read)


def _with_segmenter(table: Table, images: Sequence[str], path: Path, *, strict: bool) -> Table:
    """`table` with what a segmenter measured in each image, and for volumes the first one's label map.

    Unless `strict`, an image that the segmenter has no answer for gets empty cells.
    """
    measured = read_table(path, ["id"])
    if not (sizes := [column for column in measured.columns if column.startswith("pred_")]):
        raise InputError(f"--segmented {path} has no column pred_NAME. Give a segmenter's predictions.csv.")
    by_id = {formats.portable(row[measured.column("id")]): row for row in measured.rows}
    by_place = {Path(name).resolve(): row for name, row in by_id.items()}
    label_maps, column = defaultdict(list), measured.find("segmentation")
    for file in path.parent.rglob("*.nii.gz"):
        label_maps[file.name].append(file.absolute())
    crops = any(row[column].endswith(".nii.gz") for row in measured.rows) if column else False
    names = {(i, size): f"{i}_{size}" if len(images) > 1 else size for i in images for size in sizes}
    added, problems, rows = [*names.values(), *["mask"] * crops], Problems(), []
    if taken := [name for name in added if table.find(name)]:
        raise InputError(f"{table.path} has a column {taken[0]}, which --segmented gives too. Remove one.")
    files = {image: Files(table, image, search=True) for image in images}
    for row in table.rows:
        cells = dict.fromkeys(added, "")
        for image in (image for image in images if not is_missing(row[image])):
            found = by_place.get(files[image].listed(row).resolve()) or by_id.get(
                formats.portable(row[image])
            )
            if found is None:
                problems += [f"{table.where(row)}: {path.name} has no row for {row[image]}."] * strict
                continue
            cells |= {names[image, size]: as_cell(measured.number(found, size)) for size in sizes}
            if crops and not cells["mask"] and (name := found[str(column)]):
                if len(own := label_maps[name]) != 1:
                    problems.append(
                        f"{len(own)} files in and below {path.parent} are called {name}. Keep one."
                    )
                cells["mask"] = str(own[0]) if own else ""
        if crops and strict and not cells["mask"]:
            problems.append(f"{table.where(row)}: it has no label map in {path.name}. Remove the row.")
        rows.append(Row(row.line, row.cells | cells))
    problems.raise_if_any(table.path)
    return replace(table, columns=[*table.columns, *added], rows=rows)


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


def _read(
    path: Path, channels: Sequence[str], *, labelled: bool, name_classes: bool, series: Sequence[str] = ()
) -> Table:
    if path.suffix.lower() == ".json":
        table = read_decathlon(path, labelled=labelled, name_classes=name_classes)
    else:
        table = read_table(path, required=channels, expected=() if channels else (*series, *_IMAGE_NAMES))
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
    known = (*_ROLES.values(), UNLABELLED_NAMES)
    others = {*table.columns} - {table.find(name) for names in known for name in names}
    return found[0] != "mask" or all(DESCRIPTIVE.fullmatch(c) or _names_scans(table, c) for c in others)


def _names_scans(table: Table, column: str) -> bool:
    """Whether most of a column's cells are the names of scans, or of DICOM files or folders."""
    names = [formats.portable(row[column]) for row in table.rows if not is_missing(row[column])][
        :_SAMPLE_ROWS
    ]
    if sum(map(formats.is_scan_name, names)) > len(names) / 2:
        return True
    # Scans are often sorted into a folder for each class or patient, whose name is then no scan's.
    if not any("/" in name for name in names) and (
        name_key(column) in (*TARGET_NAMES, *map(name_key, _ROLES["patient"])) or len(set(names)) < len(names)
    ):
        return False
    paths = filter(None, (find_as_listed(table.path.parent, name) for name in names))
    return sum(is_dicom(path) or bool(formats.mask_files(path)) for path in paths) > len(names) / 2


def _warn_of_unused(table: Table, images: list[str], scans: list[str], *, stated: bool) -> None:
    if not scans:
        return
    message, hint = f"The files under {', '.join(scans)} are not used.", ""
    if further := [column for column in scans if not _MASK_NAME.search(column)]:
        hint = f"To read them as channels, give {_channels_setting([*images, *further])}."
        hint += " To keep each on its own grid, name them as --series."
    if stated:
        logger.info("%s", message)
    else:
        caveat(message, hint)


def _channels_setting(columns: Sequence[str]) -> str:
    return f'--channels "[{",".join(map(repr, columns))}]"'


def is_dicom(path: Path) -> bool:
    """Whether `path` is a DICOM file, or a folder with some."""
    with suppress(OSError):
        return any(map(formats.looks_like_dicom, path.iterdir() if path.is_dir() else [path]))
    return False


def find_as_listed(folder: Path, name: str) -> Path | None:
    # macOS and other systems spell accents in file names differently.
    for spelling in (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)):
        path = folder / spelling
        with suppress(OSError, ValueError):
            if path.exists():
                return path.parent.resolve() / path.name  # A link keeps its name, which tells the format.
    return None


class Files:
    """The files that one column names.

    With `search`, they are looked for below the table's folder, but only if none is where it is listed:
    otherwise a namesake could stand in for a file that is missing.
    """

    def __init__(self, table: Table, column: str, *, search: bool) -> None:
        self._table, self._column, self._folder = table, column, table.path.parent.resolve()
        names = {formats.portable(row[column]) for row in table.rows} - {""}
        self._found = {name: [path] for name in names if (path := find_as_listed(self._folder, name))}
        if search and names and not self._found:
            self._found = _without_own_folder(self._folder, names) or _search(self._folder, names)
            if self._found:
                name = min(self._found)
                logger.info("%s: %s is taken as %s, and so on.", table.path.name, name, self._found[name][0])

    @property
    def found(self) -> set[Path]:
        return {path for paths in self._found.values() for path in paths}

    def existing(self, row: Row) -> Path:
        path, where = self.listed(row), self._table.where(row)
        if not row[self._column]:
            raise InputError(f"{where}: {self._column} is empty. Fill it in or remove the row.")
        if formats.portable(row[self._column]) not in self._found:
            raise InputError(f"{where}: cannot find the {self._column} {path}. Correct the path.")
        return path

    def listed(self, row: Row) -> Path:
        """The row's file, or else a path that does not exist, for a reader to report."""
        name, where = formats.portable(row[self._column]), self._table.where(row)
        first, *others = self._found.get(name) or [self._folder / (name or f"({where}: no {self._column})")]
        if others:
            raise InputError(f"{where}: {name} may be {first} or {others[0]}. Write the file's path.")
        return first


def _without_own_folder(folder: Path, names: Collection[str]) -> dict[str, list[Path]]:
    """Paths that start with the folder that the table lies in, or once lay in, as CheXpert's do."""
    found = {}
    for name in names:
        first, _, rest = name.partition("/")
        is_own = first == folder.name or first.startswith("CheXpert")
        if rest and is_own and (path := find_as_listed(folder, rest)):
            found[name] = [path]
    return found


def _search(folder: Path, names: Collection[str]) -> dict[str, list[Path]]:
    """The scans below `folder` whose paths end with one of `names`, with or without the suffix."""
    wanted = defaultdict(list)
    for name in names:
        if not (listed := PurePosixPath(unicodedata.normalize("NFC", name))).is_absolute():
            wanted[listed.name].append((name, listed.parts[:-1]))
    found = defaultdict(list)
    for files in filter(None, formats.walk(folder) if wanted else ()):
        home = files[0].parent
        for path in [home] if home != folder and home.name in wanted and is_dicom(home) else files:
            *parents, own = PurePosixPath(unicodedata.normalize("NFC", path.as_posix())).parts
            stem, suffix = formats.split_suffix(own)
            for name, folders in (*wanted.get(own, ()), *(wanted.get(stem, ()) if suffix else ())):
                if not folders or tuple(parents[-len(folders) :]) == folders:
                    found[name].append(path.parent.resolve() / path.name)
    return dict(found)
