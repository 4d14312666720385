"""Sorting DICOM files into series, and finding the files that one input is read from."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydicom import Dataset

from afpe_monai.data.readers import dicom, formats
from afpe_monai.data.readers.guards import reading
from afpe_monai.errors import InputError

_LISTED_SERIES = 8
_FEWEST_BESIDE_A_PLAN = 3
_SHARED_BY_A_STACK = ("PatientID", "FrameOfReferenceUID", "Modality", "Rows", "Columns", "PixelSpacing")

Headers = dict[Path, Dataset]


class SeriesKey(NamedTuple):
    """Equal for the slices of one series in one folder."""

    location: Path
    uid: str = ""
    stand_ins: tuple[str, ...] = ()


class Member(NamedTuple):
    """What is needed of one file to find its series.

    Attributes:
        key: By its UID.
        stack: By its geometry, for a series that lies in one plane.
        depths: Of its frames along their normal.
    """

    key: SeriesKey
    stack: SeriesKey | None
    depths: frozenset[float]


def member_of(path: Path, header: Dataset) -> Member:
    location, uid = path.absolute().parent, str(header.get("SeriesInstanceUID") or "")
    if "Rows" in header and dicom.frame_count(header) > 1:  # A whole volume in one file.
        return Member(SeriesKey(path.absolute()), None, frozenset())
    # Some anonymisers blank the UID.
    keywords = () if uid else ("SeriesNumber", "SeriesDescription", "FrameOfReferenceUID", "Modality")
    key = SeriesKey(location, uid, tuple(str(header.get(keyword)) for keyword in keywords))
    position, axes = (dicom.numbers(header, f"Image{name}Patient") for name in ("Position", "Orientation"))
    if len(position) != 3 or len(axes) != 6 or dicom.is_localizer_or_screenshot(header):
        return Member(key, None, frozenset())
    # Scanners number the descriptions of a stack's slices.
    alike = [re.sub(r"\d+$", "", str(header.get("SeriesDescription"))), *map(header.get, _SHARED_BY_A_STACK)]
    stack = SeriesKey(location, "", tuple(map(str, [*alike, axes.round(3) + 0])))
    return Member(key, stack, frozenset([round(position @ np.cross(axes[:3], axes[3:]), 1)]))


def series_keys(members: dict[Path, Member]) -> dict[Path, SeriesKey]:
    """Each file's series. Series of one plane each are one, if their planes form a stack."""
    planes: dict[SeriesKey, set[float]] = defaultdict(set)
    for member in members.values():
        planes[member.key] |= member.depths
    flat = {
        file: member.stack
        for file, member in members.items()
        if member.stack and len(planes[member.key]) == 1
    }
    for file, stack in flat.items():
        planes[stack] |= members[file].depths
    joined = {file: stack for file, stack in flat.items() if len(planes[stack]) > 1}
    return {file: joined.get(file, member.key) for file, member in members.items()}


def is_derived_still(header: Dataset) -> bool:
    """Whether it is a screenshot, if no other file shares its series."""
    is_capture, image_type = "Secondary Capture" in dicom.sop_class(header), dicom.words(header, "ImageType")
    return (is_capture or "SECONDARY" in image_type) and dicom.frame_count(header) == 1


def series_headers(path: Path) -> Headers:
    """The header of each file that `read_series` reads for `path`."""
    return select_series(path)[0]


def select_series(path: Path) -> tuple[Headers, list[Path]]:
    """The slices of the series that `path` stands for, and the other images that share its series."""
    members = _series_in(path) if path.is_dir() else _series_of(path)
    slices = _slices_among(members)
    if plan := _planning_image(slices):
        del slices[plan]
    return slices, [file for file in members if file not in slices]


def files_behind(path: Path) -> list[Path]:
    """Every file that reading `path` may depend on. A slice stands for its series, and so its folder."""
    if path.is_dir():
        return [file for files in formats.walk(path) for file in files]
    with reading(path):
        file_format = formats.detect_format(header_file := formats.header_for(path))
        if data := formats.data_file(header_file, file_format):
            return [header_file, data]
        if file_format == "dicom" and dicom.kind_of(header := dicom.read_header(path)) == "volume":
            return [path] if dicom.frame_count(header) > 1 else [path, *formats.list_folder(path.parent)[0]]
    return [path]


def _slices_among(members: Headers) -> Headers:
    return {file: header for file, header in members.items() if not dicom.is_localizer_or_screenshot(header)}


def _planning_image(slices: Headers) -> Path | None:
    """The one image that cuts across all others, which scanners add to show where those lie."""
    normals = {}
    for file, header in slices.items():
        if len(orientation := dicom.numbers(header, "ImageOrientationPatient")) == 6:
            normals[file] = np.cross(orientation[:3], orientation[3:])
    if len(normals) <= _FEWEST_BESIDE_A_PLAN:
        return None
    usual = np.median(list(normals.values()), axis=0)
    across = [file for file, normal in normals.items() if abs(normal @ usual) < np.cos(np.radians(10))]
    return across[0] if len(across) == 1 else None


def _group(files: Iterable[Path]) -> dict[SeriesKey, Headers]:
    """The header of each file, by series. An unreadable one is an error, since it may be the last slice."""
    headers, members = {}, {}
    for file in filter(formats.looks_like_dicom, files):
        with reading(file.name):
            header = dicom.read_header(file)
            if dicom.kind_of(header) == "volume" or dicom.is_localizer_or_screenshot(header):
                headers[file], members[file] = header, member_of(file, header)
    series: dict[SeriesKey, Headers] = {}
    for file, key in series_keys(members).items():
        series.setdefault(key, {})[file] = headers[file]
    return series


def _series_of(file: Path) -> Headers:
    header = dicom.read_header(file)
    dicom.require_kind(header, "volume")
    if dicom.frame_count(header) > 1:
        return {file: header}
    names = _index_series(formats.file_stamps(formats.list_folder(file.absolute().parent)[0])).get(
        file.name, []
    )
    headers = {}
    for name in names:
        with reading(name):
            headers[file.with_name(name)] = dicom.read_header(file.with_name(name))
    return headers | {file: header}


@lru_cache(maxsize=1)
def _index_series(stamps: tuple[formats.Stamp, ...]) -> dict[str, list[str]]:
    """The names in each file's series. Without the cache, each series of a folder would read all others."""
    series = [
        [file.name for file in headers] for headers in _group(Path(path) for path, *_ in stamps).values()
    ]
    return {name: names for names in series for name in names}


def _scans_among(files: Iterable[Path]) -> list[Headers]:
    """The series that are more than localizers and screenshots."""
    scans = []
    for members in _group(files).values():
        slices = list(_slices_among(members).values())
        if len(slices) > 1 or (slices and not is_derived_still(slices[0])):
            scans.append(members)
    return scans


def _series_in(folder: Path) -> Headers:
    found = _scans_among(formats.list_folder(folder)[0]) or _scans_among(
        file for files in formats.walk(folder) for file in files
    )
    if not found:
        raise InputError("this folder holds no DICOM series of CT, MR or PET slices.")
    if len(found) > 1:
        listing = "; ".join(_describe(_slices_among(members), folder) for members in found[:_LISTED_SERIES])
        more = "; and more" * (len(found) > _LISTED_SERIES)
        raise InputError(
            f"this folder holds {len(found)} series: {listing}{more}. "
            "To choose one, give any one of its files in place of the folder."
        )
    return found[0]


def _describe(headers: Headers, folder: Path) -> str:
    file, header = next(iter(headers.items()))
    words = [str(header.get(keyword) or "") for keyword in ("Modality", "SeriesNumber", "SeriesDescription")]
    count = sum(map(dicom.frame_count, headers.values()))
    return f"{' '.join(filter(None, words))} ({count} slices, such as {file.relative_to(folder)})"
