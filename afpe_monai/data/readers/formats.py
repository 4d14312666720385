"""Which files a folder holds, what format each has by its content, and where a header's voxels are."""

import gzip
import logging
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path, PurePosixPath
from typing import Literal

from afpe_monai.data.readers.guards import damaged
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)

Kind = Literal["radiograph", "volume", "video"]
Stamp = tuple[str, int, int]

SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "radiograph": (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".bmp"),
    "volume": (
        ".nii",
        ".nii.gz",
        ".npy",
        ".npz",
        ".nrrd",
        ".nhdr",
        ".mha",
        ".mhd",
        ".mgz",
        ".mgh",
        ".hdr",
        ".hdr.gz",
    ),
    "video": (".avi", ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".gif", ".mpg", ".mpeg"),
}
_SUPPORTED: dict[Kind, str] = {
    "radiograph": "PNG, JPEG, TIFF, WebP, BMP, NIfTI or DICOM",
    "volume": "NIfTI, NRRD, MetaImage, MGZ, Analyze, a DICOM series, .npy or .npz",
    "video": "AVI, MP4, MOV, MKV, MPEG, GIF, NIfTI or ultrasound DICOM",
}
# The first match wins. DICOM's preamble may itself be a TIFF header, so it comes first.
_SIGNATURES = {
    "dicom": rb".{128}DICM",
    "bitmap": rb"\x89PNG|\xff\xd8\xff|II[*+]\0|MM\0[*+]|RIFF.{4}WEBP|BM.{4}\0{4}",
    "nifti": rb".{344}n\+1\0|.{4}n\+2\0",
    "pair": rb"\x5c\x01\0\0|\0\0\x01\x5c(?!ftyp|moov|mdat|wide|free)|.{4}ni2\0",
    "mgh": rb"\0\0\0\x01\0",
    "nrrd": rb"NRRD000",
    "metaimage": rb"(\w+ *=[^\n]*\n)*(ObjectType|NDims) *=",
    "npy": rb"\x93NUMPY",
    "npz": rb"PK\x03\x04",
    "avi": rb"RIFF.{4}AVI ",
    "mp4": rb".{4}(ftyp|moov|mdat|wide|free)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "gif": rb"GIF8[79]a",
    "mpeg": rb"\0\0\x01\xba",
    "mpegvideo": rb"\0\0\x01\xb3",
    "mpegts": rb"(G.{187}){3}|(.{4}G.{187}){3}",
}
# Older archives leave the preamble out and start with an early tag of group 2 or 8.
_BARE_DICOM = rb"[\x02\x08]\0[\0-\x18]\0([A-Z]{2}.\0|.\0\0\0)"
_SIGNATURE_BYTES = 1024
_SKIPPED_NAMES = {"DICOMDIR", "__MACOSX"}
_MAX_HEADER_BYTES = 2**22
_HEADER_END = {"nrrd": rb"(\r\n|\r(?!\n)|\n){2}", "metaimage": rb"ElementDataFile[^\n]*\n"}
_LISTED_SUFFIXES = {".dcm", ".dicom"}.union(*SUFFIXES.values())
_SCAN_NAME = re.compile(rf"(.+?)({'|'.join(map(re.escape, sorted(_LISTED_SUFFIXES)))})", re.IGNORECASE)
_PAIRED = re.compile(r"\.(hdr|img)(\.gz)?$", re.IGNORECASE)


def detect_format(path: Path) -> str | None:
    """The key in `_SIGNATURES` that the file's first bytes match."""
    if path.is_dir():
        raise InputError("it is a folder, where one file is needed.")
    # A pipe has size 0 too, and opening one would wait for ever.
    if path.stat().st_size == 0:
        raise InputError("the file is empty. Copy or export it again.")
    with path.open("rb") as stream:
        start = stream.read(_SIGNATURE_BYTES)
    if not start.startswith(b"\x1f\x8b\x08") or format_of(start) == "dicom":
        return format_of(start)
    unzipped = format_of(read_start(path, _SIGNATURE_BYTES))
    return unzipped if unzipped in ("nifti", "pair", "mgh") else None


def format_of(start: bytes) -> str | None:
    for name, signature in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            return name
    return "dicom" if re.match(_BARE_DICOM, start, re.DOTALL) else None


def unsupported(kind: Kind) -> InputError:
    return InputError(f"it is damaged, or not in a format for a {kind}. Use {_SUPPORTED[kind]}.")


def not_a_scan() -> InputError:
    return InputError("it is a segmentation, not a scan. Give it as the mask of its scan.")


def kind_by_name(path: Path) -> Kind | None:
    return next((kind for kind, suffixes in SUFFIXES.items() if path.name.lower().endswith(suffixes)), None)


def is_scan_name(text: str) -> bool:
    return bool(_SCAN_NAME.fullmatch(text))


def split_suffix(name: str) -> tuple[str, str]:
    """A scan's name, and its suffix such as .nii.gz."""
    return (match[1], match[2]) if (match := _SCAN_NAME.fullmatch(name)) else (name, "")


def portable(text: str) -> str:
    """A path from a table or a list, with forward slashes."""
    return str(PurePosixPath(text.replace("\\", "/"))) if text else ""


def mask_files(source: object) -> list[Path]:
    """The files of a folder with one mask for each structure, as TotalSegmentator writes. Else none."""
    files = list_folder(source)[0] if isinstance(source, Path) and source.is_dir() else []
    return [file for file in files if kind_by_name(file) == "volume"]


def looks_like_dicom(path: Path) -> bool:
    """Whether the name or the content says DICOM. Files named as another known format are not opened."""
    name = path.name.lower()
    if name.endswith((".dcm", ".dicom", ".ima")):
        return True
    if kind_by_name(path) or name.endswith((".gz", ".raw", ".zraw")) or header_for(path) != path:
        return False
    try:
        return detect_format(path) == "dicom"
    except PermissionError:
        return True  # It may be a slice, so let a reader report it.
    except (InputError, OSError, EOFError, zlib.error):
        return False


def list_folder(folder: Path) -> tuple[list[Path], list[Path]]:
    """The visible files and the visible subfolders, each in sorted order."""
    files: list[Path] = []
    folders: list[Path] = []
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if not entry.name.startswith(".") and entry.name.upper() not in _SKIPPED_NAMES:
            (folders if entry.is_dir() else files).append(entry)
    return files, folders


def file_stamps(files: Iterable[Path]) -> tuple[Stamp, ...]:
    """The path, size and time of change of each file that is there."""
    stats = [(file, file.stat()) for file in files if file.is_file()]
    return tuple((str(file), stat.st_size, stat.st_ctime_ns) for file, stat in stats)


def walk(root: Path) -> Iterator[list[Path]]:
    """Yield the files of `root`, then those of each folder below it. Links are followed, once each."""
    seen = set()
    pending = [root]
    while pending:
        folder = pending.pop()
        if (target := folder.resolve()) in seen:
            continue
        seen.add(target)
        try:
            files, folders = list_folder(folder)
        except OSError as error:
            logger.warning("%s: this folder is left out: %s.", folder, error.strerror)
            continue
        pending.extend(reversed(folders))
        yield files


@contextmanager
def open_unzipped(path: Path) -> Iterator[BufferedIOBase]:
    with path.open("rb") as file:
        # Bare voxels may start with gzip's two bytes, so the third counts too, and an .img's name.
        is_zipped = file.peek(3).startswith(b"\x1f\x8b\x08") and path.suffix.lower() != ".img"
        yield gzip.GzipFile(fileobj=file) if is_zipped else file


def read_start(path: Path, size: int) -> bytes:
    with open_unzipped(path) as stream:
        return stream.read(size)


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
