"""Sorting DICOM files into series, and finding the files that one input is read from."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydicom import Dataset

from afpe_monai.data.readers import dicom, formats
from afpe_monai.data.readers.guards import reading
from afpe_monai.errors import InputError

_LISTED_SERIES = 24
_FEWEST_BESIDE_A_PLAN = 3
_SHARED_BY_A_STACK = ("PatientID", "Modality", "Rows", "Columns")
_MOST_IN_A_BREATH_HOLD = 4  # slices of a cine
_FEWEST_UNTIMED_PHASES = 10  # Fewer images at one position may as well be echoes.
_LATEST_FIRST_PHASE, _LONGEST_BEAT = 0.15, 2.5  # seconds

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
        stack: By its folder and geometry, if it may be a part of a larger scan.
        images: Each frame's depth along `normal`, and its trigger time.
        study: Its UID, or else `frame_of_reference`.
    """

    key: SeriesKey
    stack: SeriesKey | None
    images: tuple[tuple[float, float | None], ...]
    normal: tuple[float, ...]
    study: str
    frame_of_reference: str
    modality: str
    number: str
    description: str
    frames: int
    is_slice: bool
    is_derived_still: bool


class Series(NamedTuple):
    """The files of one scan, which may be several series by their UIDs. Any of them stands for all."""

    members: dict[Path, Member]

    @property
    def file(self) -> Path:
        return next((file for file, member in self.members.items() if member.is_slice), min(self.members))

    @property
    def first(self) -> Member:
        return self.members[self.file]

    @property
    def planes(self) -> dict[float, list[float | None]]:
        """The trigger times at each depth."""
        found = defaultdict(list)
        for member in self.members.values():
            for depth, time in member.images:
                found[depth].append(time)
        return found

    @property
    def is_cine(self) -> bool:
        """Whether it is MR with several phases at a position."""
        return self.first.modality == "MR" and any(
            len(times) >= _FEWEST_UNTIMED_PHASES if None in times else len(set(times)) > 1
            for times in self.planes.values()
        )

    @property
    def phase(self) -> float | None:
        """The trigger time of a stack that shows one."""
        times = [time for own in self.planes.values() for time in own if time is not None]
        return float(np.median(times)) if len(times) == len(self.planes) > 1 and not self.is_cine else None

    @property
    def is_part_of_a_cine(self) -> bool:
        return self.phase is not None or (self.is_cine and len(self.planes) <= _MOST_IN_A_BREATH_HOLD)

    def describe(self, folder: Path) -> str:
        count = sum(member.frames for member in self.members.values() if member.is_slice)
        size = f"{len(self.planes)} slice(s) in {count} images" if self.is_cine else f"{count} slices"
        name = " ".join(filter(None, (self.first.modality, self.first.number, self.first.description)))
        return f"{name} ({size}, such as {self.file.relative_to(folder.absolute())})"


def member_of(path: Path, header: Dataset) -> Member:
    location, modality = path.absolute().parent, dicom.modality(header)
    uid, number, description, study, frame = (
        str(header.get(keyword) or "")
        for keyword in (
            *("SeriesInstanceUID", "SeriesNumber", "SeriesDescription"),
            *("StudyInstanceUID", "FrameOfReferenceUID"),
        )
    )
    frames = dicom.frame_count(header) if "Rows" in header else 1
    # Some anonymisers blank the UID.
    key = SeriesKey(location, uid, () if uid else (number, description, frame, modality))
    member = Member(
        SeriesKey(path.absolute()) if frames > 1 else key,
        *(None, (), (), study or frame, frame, modality, number, description, frames),
        is_slice=not dicom.is_localizer_or_screenshot(header),
        is_derived_still=_is_derived_still(header),
    )
    if not member.is_slice or (frames > 1 and modality != "MR"):
        return member
    axes = dicom.numbers(dicom.section(header, 0, "PlaneOrientationSequence"), "ImageOrientationPatient")
    positions = [
        dicom.numbers(dicom.section(header, index, "PlanePositionSequence"), "ImagePositionPatient")
        for index in range(min(frames, len(dicom.items(header, "PerFrameFunctionalGroupsSequence")) or 1))
    ]
    if len(axes) != 6 or set(map(len, positions)) != {3}:
        return member
    normal = np.cross(axes[:3], axes[3:])
    spacing = dicom.pixel_spacing(dicom.section(header, 0, "PixelMeasuresSequence"))
    alike = [*map(header.get, _SHARED_BY_A_STACK), spacing, axes.round(3) + 0]
    return member._replace(
        stack=SeriesKey(location, "", tuple(map(str, alike))),
        images=tuple(
            (round(float(position @ normal), 1), dicom.trigger_time(header, index))
            for index, position in enumerate(positions)
        ),
        normal=tuple(normal.tolist()),
    )


def series_keys(members: dict[Path, Member]) -> dict[Path, SeriesKey]:
    """Each file's series. Series of one plane each are one, if their planes form a stack.

    So are the slices or the phases of a cine, also from neighbouring folders of one study.
    """
    keys = {file: member.key for file, member in members.items()}
    placed = {file: member for file, member in members.items() if member.stack}
    for across_folders in (False, True):
        wholes = defaultdict(list)
        for part in _by_key(placed, keys):
            if whole := _whole_of(part, across_folders):
                wholes[whole].append(part)
        for whole, parts in wholes.items():
            if len(parts) > 1 and _complement_each_other(parts):
                keys |= {file: whole for part in parts for file in part.members}
    return keys


def _by_key(members: dict[Path, Member], keys: dict[Path, SeriesKey]) -> list[Series]:
    found: dict[SeriesKey, dict[Path, Member]] = defaultdict(dict)
    for file, member in members.items():
        found[keys[file]][file] = member
    return list(map(Series, found.values()))


def _whole_of(part: Series, across_folders: bool) -> SeriesKey | None:
    """The key that it shares with the other parts of its scan, if it may be a part."""
    first, is_of_cine = part.first, part.is_part_of_a_cine
    assert first.stack
    if not ((is_of_cine and first.study) if across_folders else (is_of_cine or len(part.planes) == 1)):
        return None
    # Scanners number the descriptions of the parts.
    name = re.sub(r"\d+" if is_of_cine else r"\d+$", "", first.description)
    depths = "" if part.phase is None else str(sorted(part.planes))
    # Anonymisers may give each image a frame of reference of its own.
    session = first.study if is_of_cine else first.frame_of_reference
    location = first.stack.location.parent if across_folders else first.stack.location
    return SeriesKey(location, "", (*first.stack.stand_ins, name, depths, session))


def _complement_each_other(parts: list[Series]) -> bool:
    if phases := [part.phase for part in parts if part.phase is not None]:
        is_one_beat = min(phases) < _LATEST_FIRST_PHASE and max(phases) < _LONGEST_BEAT
        return is_one_beat and len(set(phases)) == len(parts)
    return len({depth for part in parts for depth in part.planes}) > max(len(part.planes) for part in parts)


def _is_derived_still(header: Dataset) -> bool:
    """Whether it is a screenshot, if no other file shares its series."""
    is_capture, image_type = "Secondary Capture" in dicom.sop_class(header), dicom.words(header, "ImageType")
    return (is_capture or "SECONDARY" in image_type) and dicom.frame_count(header) == 1


def series_headers(path: Path) -> Headers:
    """The header of each file that `read_series` reads for `path`."""
    return select_series(path)[0]


def select_series(path: Path) -> tuple[Headers, list[Path]]:
    """The slices of the series that `path` stands for, and the other images that share its series."""
    members = {}
    for file in (_only_series_in(path) if path.is_dir() else _series_of(path)).members:
        with reading(file.name):
            members[file] = dicom.read_header(file)
    slices = _slices_among(members)
    if plan := _planning_image(slices):
        del slices[plan]
    return slices, [file for file in members if file not in slices]


def list_series(path: Path) -> list[Series]:
    """The CT, MR and PET scans in a folder, or if it has none those below it; or the one of a file."""
    if not path.is_dir():
        return [_series_of(path)]
    return _scans_among(formats.list_folder(path)[0]) or _scans_among(
        file for files in formats.walk(path) for file in files
    )


def describe_series(found: list[Series], folder: Path) -> str:
    listing = "; ".join(series.describe(folder) for series in found[:_LISTED_SERIES])
    return listing + "; and more" * (len(found) > _LISTED_SERIES)


def files_behind(path: Path) -> list[Path]:
    """Every file that reading `path` may depend on. A slice stands for its series, and so its folder."""
    if path.is_dir():
        return [file for files in formats.walk(path) for file in files]
    with reading(path):
        file_format = formats.detect_format(header_file := formats.header_for(path))
        if data := formats.data_file(header_file, file_format):
            return [header_file, data]
        if file_format == "dicom" and dicom.kind_of(header := dicom.read_header(path)) == "volume":
            member = member_of(path, header)
            files = [path] if _is_whole(path, member) else [path, *formats.list_folder(path.parent)[0]]
            if any(time is not None for _, time in member.images):
                files += [file for file in _series_of(path).members if file.parent != path.absolute().parent]
            return files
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


@lru_cache(maxsize=2**14)
def _read_member(stamp: formats.Stamp) -> Member | None:
    """An unreadable file is an error, since it may be the last slice."""
    if not formats.looks_like_dicom(file := Path(stamp[0])):
        return None
    with reading(file.name):
        header = dicom.read_header(file)
        is_member = dicom.kind_of(header) == "volume" or dicom.is_localizer_or_screenshot(header)
        return member_of(file, header) if is_member else None


def _group(files: Iterable[Path]) -> list[Series]:
    return _group_once(formats.file_stamps(file.absolute() for file in files))


@lru_cache(maxsize=1)
def _group_once(stamps: tuple[formats.Stamp, ...]) -> list[Series]:
    """Without the cache, each series of a folder would sort all others."""
    members = {Path(stamp[0]): member for stamp in stamps if (member := _read_member(stamp))}
    return _by_key(members, series_keys(members))


def _is_whole(file: Path, member: Member) -> bool:
    """Whether it is a volume in one file, which no other file can add to."""
    alone = Series({file: member})
    return member.frames > 1 and not (alone.is_part_of_a_cine or len(alone.planes) == 1)


def _series_of(file: Path) -> Series:
    header, file = dicom.read_header(file), file.absolute()
    dicom.require_kind(header, "volume")
    if _is_whole(file, member := member_of(file, header)):
        return Series({file: member})

    def among(files: list[Path]) -> Series:
        return next(
            each for each in _group(files if file in files else [*files, file]) if file in each.members
        )

    series = among(formats.list_folder(file.parent)[0])
    if member.study and series.is_part_of_a_cine:
        return among(_files_around(file.parent, member.study))
    return series


def _files_around(folder: Path, study: str) -> list[Path]:
    """Those of `folder` and of the folders beside it whose first image is of this study."""
    found, beside = formats.list_folder(folder)[0], []
    with suppress(OSError):
        beside = [other for other in formats.list_folder(folder.parent)[1] if other != folder]
    for other in beside:
        with suppress(OSError):
            files = formats.list_folder(other)[0]
            found += files if _study_of(files) == study else []
    return sorted(found)


def _study_of(files: list[Path]) -> str:
    for file in files:
        with suppress(InputError):
            if member := next(map(_read_member, formats.file_stamps([file])), None):
                return member.study
    return ""


def _scans_among(files: Iterable[Path]) -> list[Series]:
    """The series that are more than localizers and screenshots."""
    scans = []
    for series in _group(files):
        slices = [member for member in series.members.values() if member.is_slice]
        if len(slices) > 1 or (slices and not slices[0].is_derived_still):
            scans.append(series)
    return scans


def _only_series_in(folder: Path) -> Series:
    if not (found := list_series(folder)):
        raise InputError("this folder holds no DICOM series of CT, MR or PET slices.")
    if len(found) > 1:
        raise InputError(
            f"this folder holds {len(found)} series: {describe_series(found, folder)}. "
            "To choose one, give any one of its files in place of the folder."
        )
    return found[0]
