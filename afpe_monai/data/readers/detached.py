"""Headers that keep their voxels in a second file: which file that is, and whether it may be read."""

import re
from contextlib import suppress
from pathlib import Path

from afpe_monai.data.readers.guards import damaged
from afpe_monai.errors import InputError

_MAX_HEADER_BYTES = 2**22
_HEADER_END = {"nrrd": rb"(\r\n|\r(?!\n)|\n){2}", "metaimage": rb"ElementDataFile[^\n]*\n"}
_PAIRED = re.compile(r"\.(hdr|img)(\.gz)?$", re.IGNORECASE)


def text_header(path: Path, file_format: str) -> bytes:
    """The header of an NRRD or MetaImage file, up to where its voxels may start."""
    with path.open("rb") as stream:
        start = stream.read(_MAX_HEADER_BYTES)
    if end := re.search(_HEADER_END[file_format], start):
        return start[: end.end()]
    if len(start) == _MAX_HEADER_BYTES:
        raise damaged("its header has no end")
    return start


def header_fields(path: Path, file_format: str) -> list[tuple[str, str]]:
    """The lines of such a header, as lower-case key and value.

    ITK opens the data file before it tells its name, and does not tell what it filled in by default.
    """
    start = text_header(path, file_format)
    lines = (
        re.split("[:=]", line.decode(errors="surrogateescape"), maxsplit=1) for line in start.splitlines()
    )
    return [(line[0].strip().lower(), line[1].strip()) for line in lines if len(line) == 2]


def data_file(path: Path, file_format: str | None) -> Path | None:
    """The file with the voxels of the header `path`, if that is another one."""
    if file_format == "pair":
        return _checked(_partner(path, "img") or path.with_suffix(".img"), path)
    if file_format is None or file_format not in _HEADER_END:
        return None
    keys = ("data file", "datafile") if file_format == "nrrd" else ("elementdatafile",)
    names = [value for key, value in header_fields(path, file_format) if key in keys]
    if len(names) > 1 or (not names and file_format == "metaimage"):
        raise damaged("its header does not say where its voxels are")
    if not names or (file_format == "metaimage" and names[0] in ("LOCAL", "Local", "local")):
        return None
    if names[0].startswith("LIST") or "%" in names[0]:
        raise InputError("its voxels are spread over several files. Save it as one .nrrd, .mha or .nii.gz.")
    if names[0] in ("", "-") or not names[0].isprintable():
        raise damaged("its header does not say where its voxels are")
    return _checked(path.parent / names[0], path)


def header_for(path: Path) -> Path:
    """The .hdr that an .img belongs to, since users name either. Any other file stands for itself."""
    if path.name.lower().endswith((".img", ".img.gz")):
        with suppress(OSError):  # A reader reports it.
            return _partner(path, "hdr") or path
    return path


def _partner(path: Path, suffix: str) -> Path | None:
    """The other half of an .hdr/.img pair, if it is there."""
    stem = _PAIRED.sub("", path.name)
    endings = (f".{suffix}", f".{suffix}.gz", f".{suffix.upper()}", f".{suffix.upper()}.GZ")
    return next((file for ending in endings if (file := path.with_name(stem + ending)).is_file()), None)


def _checked(data: Path, header: Path) -> Path:
    """A header from elsewhere must not bring the reader's other files into a result."""
    folders = (header.parent.resolve(), header.resolve().parent)
    if not any(map(data.resolve().is_relative_to, folders)):
        raise InputError(f"its data file ({data.name}) lies outside its folder. Put the two side by side.")
    if not data.is_file():
        raise InputError(f"its data file ({data.name}) is missing. Put the two side by side.")
    return data
