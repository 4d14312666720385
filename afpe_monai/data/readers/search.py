"""From the files and folders that a user names to a list of inputs."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

from afpe_monai.data.readers import dicom, formats, nifti
from afpe_monai.data.readers.dicom.series import Member, SeriesKey, member_of, series_keys
from afpe_monai.data.readers.guards import name_a_few, reading
from afpe_monai.errors import InputError, unknown_name

logger = logging.getLogger(__name__)

SOFTWARE = "afpe-monai"
# What may be written beside a label map.
COMPANIONS = (
    *(".beats.csv", ".volumes.csv", ".volume.png", ".contours.mp4"),
    *(".probabilities.npz", ".overlay.png", ".scan.nii.gz"),
)

_DETACHED_HEADERS = (".hdr", ".hdr.gz", ".mhd", ".nhdr")
_UNSUPPORTED = re.compile(
    r"\.(aim|am|brik|czi|dcm|gipl|h5|hdf5|ics|ims|img|isq|lsm|mat|mgh|mha|mif|mnc|mrc|mvl|nd2|nii|npy|nrrd"
    r"|par|raw|rec|vol|vti|vtk|zraw"
    r"|avif|heic|heif|j2k|jp2|jpf|jxl|ndpi|pbm|pgm|pnm|ppm|svs"
    r"|3gp|asf|flv|h264|m2ts|m2v|mts|ogv|ts|vob|wmv"
    r"|7z|iso|rar|tar|tgz|zip)(\.(gz|bz2|xz|zst))?$"
)
_NOT_READ = "in a format that is not read, so convert or unpack them"
_LOCALIZER = "of localizers or screenshots"
_OUTPUT = "that afpe-monai wrote"
_SKIPPED_KINDS = {
    "radiograph": "of 2D images",
    "volume": "of volumes",
    "video": "of videos",
    "mask": "of segmentations",
}

Paths = Sequence[Path | str] | Path | str


def as_paths(paths: Paths) -> list[Path]:
    return [Path(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]


class _Finding(NamedTuple):
    """A file's kind, "damaged", or why it is no input; and its series, if it is part of a volume."""

    kind: str
    series: SeriesKey | None = None
    member: Member | None = None


def find_inputs(paths: Paths, kind: formats.Kind | Literal["mask", "image"]) -> list[Path]:
    """List each input once, spelt as in `paths`: the files named, and those of `kind` below the folders.

    A DICOM series is one input. Files that are missing or damaged are listed, for a reader to report.
    "mask" finds what "volume" does, and also DICOM SEG, RTSTRUCT and .seg.nrrd. "image" finds radiographs and
    videos. One warning names the scans left out.
    """
    if kind not in (*_SKIPPED_KINDS, "image"):
        raise unknown_name("kind of input", kind, _SKIPPED_KINDS)
    wanted = {kind, "damaged", *{"mask": ["volume"], "image": ["radiograph", "video"]}.get(kind, ())}
    inputs: dict[SeriesKey | Path, Path] = {}
    skipped: dict[Path, str] = {}
    named = {path: os.path.isdir(path) for path in as_paths(paths)}  # noqa: PTH112 - `Path.is_dir` may raise.
    walks = {path: list(formats.walk(path)) for path, is_folder in named.items() if is_folder}
    slices = [p for p in named if p not in walks and "volume" in wanted and formats.looks_like_dicom(p)]
    beside = [next(formats.walk(folder), []) for folder in dict.fromkeys(path.parent for path in slices)]
    findings = _inspect_folders([*chain(*walks.values()), *beside], wanted)
    for path in named:
        if path not in walks:
            series = findings.get(path, _Finding("")).series if "volume" in wanted else None
            inputs.setdefault(series or formats.header_for(path).absolute(), path)
        for files in walks.get(path, ()):
            own = {file: findings[file] for file in files if file in findings}
            skipped |= {file: found.kind for file, found in own.items() if found.kind not in wanted}
            for identity, found in _inputs_among(own, wanted):
                inputs.setdefault(identity, found)
    _warn_of_split_series(inputs)
    _warn_of_skipped({file: reason for file, reason in skipped.items() if file.absolute() not in inputs})
    return list(inputs.values())


def _warn_of_skipped(skipped: dict[Path, str]) -> None:
    by_reason = defaultdict(list)
    for file, reason in skipped.items():
        by_reason[_SKIPPED_KINDS.get(reason, reason)].append(str(file))
    parts = [f"{len(files):,} {reason} ({name_a_few(files)})" for reason, files in by_reason.items()]
    if parts:
        logger.warning("Skipping files: %s.", "; ".join(parts))


def _warn_of_split_series(inputs: dict[SeriesKey | Path, Path]) -> None:
    first_seen: dict[str, Path] = {}
    for key, path in inputs.items():
        if isinstance(key, SeriesKey) and key.uid and first_seen.setdefault(key.uid, path) != path:
            logger.warning(
                "%s: its series is also in %s. If they are parts of one volume, put them in one folder.",
                path,
                first_seen[key.uid],
            )


def _inspect(file: Path) -> _Finding:
    try:
        with reading(file):
            header = dicom.read_header(file)
            if (kind := dicom.kind_of(header)) == "volume":
                return _Finding(kind, None, member_of(file, header))
            if dicom.is_segmentation(header):
                return _Finding("mask")
            if dicom.is_localizer_or_screenshot(header):
                return _Finding(_LOCALIZER)
            return _Finding(kind or f"of other DICOM, modality {dicom.modality(header) or 'not stated'}")
    except InputError:
        return _Finding("damaged")


def _inspect_folders(folders: list[list[Path]], wanted: set[str]) -> dict[Path, _Finding]:
    """All at once, since a cine may have a folder for each slice."""
    findings = {file: found for files in folders for file, found in _inspect_folder(files, wanted).items()}
    members = {file.absolute(): found.member for file, found in findings.items() if found.member}
    keys = series_keys(members)
    sizes = Counter(keys.values())
    for file, found in findings.items():
        if found.member:
            is_screenshot = found.member.is_derived_still and sizes[keys[file.absolute()]] == 1
            findings[file] = (
                _Finding(_LOCALIZER) if is_screenshot else found._replace(series=keys[file.absolute()])
            )
    return findings


def _inspect_folder(files: list[Path], wanted: set[str]) -> dict[Path, _Finding]:
    """What each of one folder's files is, if it looks like a scan and is not the data of another."""
    findings = {}
    data_files = set(_data_files(files))
    for file in files:
        name = file.name.lower()
        if file in data_files:
            continue
        if formats.looks_like_dicom(file):
            findings[file] = _inspect(file)
        elif kind := formats.kind_by_name(file):
            findings[file] = _Finding(_kind_of_file(file, kind, wanted))
        elif _UNSUPPORTED.search(name):
            findings[file] = _Finding(_NOT_READ)
    return findings


def _kind_of_file(file: Path, by_name: formats.Kind, wanted: set[str]) -> str:
    name = file.name.lower()
    if name.endswith((".seg.nrrd", ".seg.nhdr")):
        return "mask"
    if is_own_label_map(file):
        return "mask" if by_name == "volume" else _OUTPUT
    stem = file.name.removesuffix(".gz").rsplit(".", 2)[0]
    if name.endswith(COMPANIONS) and any(
        is_own_label_map(file.with_name(stem + suffix)) for suffix in (".nii.gz", ".png")
    ):
        return _OUTPUT
    if name.endswith((".nii", ".nii.gz")):
        with suppress(InputError), reading(file):
            header = nifti.read_header(file)
            if formats.detect_format(file) == "nifti" and ("volume" not in wanted or header["dim"][0] == 2):
                return nifti.plane_kind(header) or by_name
    return by_name


def is_own_label_map(file: Path) -> bool:
    """Whether its header names afpe-monai as its writer."""
    with suppress(InputError), reading(file):
        if file.name.endswith(".nii.gz") and formats.detect_format(file) == "nifti":
            return nifti.read_header(file)["descrip"].item().startswith(SOFTWARE.encode())
        if file.suffix == ".png" and formats.detect_format(file) == "bitmap":
            return f"tEXtSoftware\0{SOFTWARE}".encode() in formats.read_start(file, 128)
    return False


def _data_files(files: list[Path]) -> Iterator[Path]:
    for file in files:
        if file.name.lower().endswith(_DETACHED_HEADERS):
            with suppress(InputError), reading(file):
                if data := formats.data_file(file, formats.detect_format(file)):
                    yield data


def _inputs_among(
    findings: dict[Path, _Finding], wanted: set[str]
) -> Iterator[tuple[SeriesKey | Path, Path]]:
    """The inputs among one folder's files, each with a key that is the same however it is reached."""
    all_series = {found.series for found in findings.values() if found.series}
    for file, found in findings.items():
        if found.kind in wanted:
            # A series from several folders has the one above them for its location.
            is_whole_folder = (
                found.series
                and len(all_series) == 1
                and found.series.location != file.absolute().parent.parent
            )
            yield found.series or file.absolute(), file.parent if is_whole_folder else file
