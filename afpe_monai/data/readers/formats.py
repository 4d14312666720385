"""Which files a folder holds, and what format each one has by its content."""

import logging
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from afpe_monai.data.readers.detached import header_for
from afpe_monai.data.readers.voxels import read_start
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
    "picture": rb"\x89PNG|\xff\xd8\xff|II[*+]\0|MM\0[*+]|RIFF.{4}WEBP|BM.{4}\0{4}",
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
