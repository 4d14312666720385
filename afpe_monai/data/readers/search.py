"""From the files and folders that a user names to a list of inputs."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from afpe_monai.data.readers import dicom
from afpe_monai.data.readers.formats import SUFFIXES, Kind, looks_like_dicom, walk
from afpe_monai.data.readers.guards import reading
from afpe_monai.data.readers.series import SeriesKey, series_key
from afpe_monai.errors import InputError, unknown_name

logger = logging.getLogger(__name__)

Paths = Sequence[Path | str] | Path | str


def as_paths(paths: Paths) -> list[Path]:
    return [Path(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]


def find_inputs(paths: Paths, kind: Kind) -> list[Path]:
    """List each input once, spelt as in `paths`: the files named, and those of `kind` below the folders.

    A DICOM series is one input. Files that are missing or damaged are listed, for a reader to report.
    """
    if kind not in SUFFIXES:
        raise unknown_name("kind of input", kind, SUFFIXES)
    inputs: dict[SeriesKey | Path, Path] = {}
    for path in as_paths(paths):
        if _is_folder(path):
            for files in walk(path):
                for identity, found in _inputs_among(files, kind):
                    inputs.setdefault(identity, found)
        else:
            series = _inspect(path)[1] if kind == "volume" and looks_like_dicom(path) else None
            inputs.setdefault(series or path.absolute(), path)
    _warn_of_split_series(inputs)
    return list(inputs.values())


def _warn_of_split_series(inputs: dict[SeriesKey | Path, Path]) -> None:
    first_seen: dict[str, Path] = {}
    for key, path in inputs.items():
        if isinstance(key, SeriesKey) and key.uid and first_seen.setdefault(key.uid, path) != path:
            logger.warning(
                "%s: its series is also in %s. If they are parts of one volume, put them in one folder.",
                path,
                first_seen[key.uid],
            )


def _is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError:
        return False


def _inspect(file: Path) -> tuple[str | None, SeriesKey | None]:
    """A DICOM file's kind, or "damaged", and its series if it is part of a volume."""
    try:
        with reading(file):
            header = dicom.read_header(file)
            kind = dicom.kind_of(header)
            return kind, series_key(file, header) if kind == "volume" else None
    except InputError:
        return "damaged", None


def _inputs_among(files: list[Path], kind: Kind) -> Iterator[tuple[SeriesKey | Path, Path]]:
    """The inputs among one folder's files, each with a key that is the same however it is reached."""
    inspected = {file: _inspect(file) for file in files if looks_like_dicom(file)}
    all_series = {series for _, series in inspected.values() if series and kind == "volume"}
    for file in files:
        found, series = inspected.get(file, (None, None))
        if series and series in all_series:
            yield series, file.parent if len(all_series) == 1 else file
        elif found in (kind, "damaged") or file.name.lower().endswith(SUFFIXES[kind]):
            yield file.absolute(), file
