"""From the names in a manifest's column to files."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath

from afpe_monai.data.readers.formats import SUFFIXES, looks_like_dicom, walk
from afpe_monai.errors import InputError
from afpe_monai.tables import Row, Table

logger = logging.getLogger(__name__)

_SUFFIXES = {".dcm", ".dicom", ".nrrd", ".mha", ".mhd"}.union(*SUFFIXES.values())
_SCAN_NAME = re.compile(rf"(.+?)({'|'.join(map(re.escape, sorted(_SUFFIXES)))})", re.IGNORECASE)


def is_scan_name(text: str) -> bool:
    return bool(_SCAN_NAME.fullmatch(text))


def split_suffix(name: str) -> tuple[str, str]:
    """A scan's name, and its suffix such as .nii.gz."""
    return (match[1], match[2]) if (match := _SCAN_NAME.fullmatch(name)) else (name, "")


def is_dicom(path: Path) -> bool:
    """Whether `path` is a DICOM file, or a folder with some."""
    with suppress(OSError):
        return any(map(looks_like_dicom, path.iterdir() if path.is_dir() else [path]))
    return False


def portable(text: str) -> str:
    return str(PurePosixPath(text.replace("\\", "/"))) if text else ""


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
        names = {portable(row[column]) for row in table.rows} - {""}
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
        if portable(row[self._column]) not in self._found:
            raise InputError(f"{where}: cannot find the {self._column} {path}. Correct the path.")
        return path

    def listed(self, row: Row) -> Path:
        """The row's file, or else a path that does not exist, for a reader to report."""
        name, where = portable(row[self._column]), self._table.where(row)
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
    for files in filter(None, walk(folder) if wanted else ()):
        home = files[0].parent
        for path in [home] if home != folder and home.name in wanted and is_dicom(home) else files:
            *parents, own = PurePosixPath(unicodedata.normalize("NFC", path.as_posix())).parts
            stem = match[1] if (match := _SCAN_NAME.fullmatch(own)) else None
            for name, folders in (*wanted.get(own, ()), *wanted.get(stem or "/", ())):
                if not folders or tuple(parents[-len(folders) :]) == folders:
                    found[name].append(path.parent.resolve() / path.name)
    return dict(found)
