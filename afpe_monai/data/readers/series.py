"""DICOM series: sorting files into series, and stacking one into a volume."""

import filecmp
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydicom import Dataset

from afpe_monai.data.readers import dicom
from afpe_monai.data.readers.display import rescale
from afpe_monai.data.readers.formats import (
    Stamp,
    detect_format,
    file_stamps,
    list_folder,
    looks_like_dicom,
    walk,
)
from afpe_monai.data.readers.frames import read_frames
from afpe_monai.data.readers.guards import check_volume_size, reading
from afpe_monai.errors import InputError

_LISTED_SERIES = 8
_SAME_POSITION_MM = 1e-3
_POSITION_TOLERANCE = 0.2  # Of the slice distance. Scanners round; a missing slice gives at least 1/3.


@dataclass(frozen=True)
class _Slice:
    file: Path
    frame: int
    size: tuple[int, int]
    position: np.ndarray
    orientation: np.ndarray
    spacing: tuple[float, float] | None
    rescaling: Dataset


class SeriesKey(NamedTuple):
    """Equal for the slices of one series in one folder."""

    place: Path
    uid: str = ""
    stand_ins: tuple[str, ...] = ()


def series_key(path: Path, header: Dataset) -> SeriesKey:
    if dicom.frame_count(header) > 1:  # A whole volume in one file.
        return SeriesKey(path.absolute())
    if uid := header.get("SeriesInstanceUID"):
        return SeriesKey(path.absolute().parent, str(uid))
    # Some anonymisers blank the UID.
    keywords = ("SeriesNumber", "SeriesDescription", "FrameOfReferenceUID", "Modality")
    return SeriesKey(path.absolute().parent, "", tuple(str(header.get(keyword)) for keyword in keywords))


def read_series(path: Path) -> tuple[np.ndarray, np.ndarray, bool]:
    """Read the only series in a folder, or the series of a file.

    Returns:
        The values as (columns, rows, slices), their RAS affine, and whether it has a spacing.
    """
    headers = series_headers(path)
    first = next(iter(headers.values()))
    check_volume_size((first.Columns, first.Rows, sum(map(dicom.frame_count, headers.values()))))
    slices = _sort([part for file, header in headers.items() for part in _slices_of(file, header)])
    affine = _affine(slices)
    return _stack(slices), affine, slices[0].spacing is not None


def series_headers(path: Path) -> dict[Path, Dataset]:
    """The header of each file that `read_series` reads for `path`."""
    return _series_in(path) if path.is_dir() else _series_of(path)


def files_behind(path: Path) -> list[Path]:
    """Every file that reading `path` may depend on. A slice stands for its series, and so its folder."""
    if path.is_dir():
        return [file for files in walk(path) for file in files]
    with reading(path):
        if detect_format(path) == "dicom" and dicom.kind_of(header := dicom.read_header(path)) == "volume":
            return [path] if dicom.frame_count(header) > 1 else [path, *list_folder(path.parent)[0]]
    return [path]


def _group(files: Iterable[Path]) -> dict[SeriesKey, dict[Path, Dataset]]:
    """The header of each file, by series. An unreadable one is an error, since it may be the last slice."""
    series: dict[SeriesKey, dict[Path, Dataset]] = {}
    for file in filter(looks_like_dicom, files):
        with reading(file.name):
            header = dicom.read_header(file)
            if dicom.kind_of(header) == "volume":
                series.setdefault(series_key(file, header), {})[file] = header
    return series


def _series_of(file: Path) -> dict[Path, Dataset]:
    header = dicom.read_header(file)
    dicom.require_kind(header, "volume")
    if dicom.frame_count(header) > 1:
        return {file: header}
    key = series_key(file, header)
    names = _index_series(file_stamps(list_folder(key.place)[0])).get(key, [])
    return _group(map(file.with_name, names)).get(key, {}) | {file: header}


@lru_cache(maxsize=1)
def _index_series(stamps: tuple[Stamp, ...]) -> dict[SeriesKey, list[str]]:
    """The file names of each series. Without the cache, each series of a folder would read all the others."""
    series = _group(Path(path) for path, *_ in stamps)
    return {key: [file.name for file in headers] for key, headers in series.items()}


def _series_in(folder: Path) -> dict[Path, Dataset]:
    series = _group(list_folder(folder)[0]) or _group(file for files in walk(folder) for file in files)
    found = list(series.values())
    if not found:
        raise InputError("this folder holds no DICOM series of CT, MR or PET slices.")
    if len(found) > 1:
        listing = "; ".join(_describe(headers, folder) for headers in found[:_LISTED_SERIES])
        more = "; and more" * (len(found) > _LISTED_SERIES)
        raise InputError(
            f"this folder holds {len(found)} series: {listing}{more}. "
            "To choose one, give any one of its files in place of the folder."
        )
    return found[0]


def _describe(headers: dict[Path, Dataset], folder: Path) -> str:
    file, header = next(iter(headers.items()))
    words = [str(header.get(keyword) or "") for keyword in ("Modality", "SeriesNumber", "SeriesDescription")]
    count = sum(map(dicom.frame_count, headers.values()))
    return f"{' '.join(filter(None, words))} ({count} slices, such as {file.relative_to(folder)})"


def _slices_of(file: Path, header: Dataset) -> list[_Slice]:
    with reading(file.name):
        count = dicom.frame_count(header)
        if count > 1 and len(header.get("PerFrameFunctionalGroupsSequence") or ()) != count:
            raise InputError("it does not state where each of its frames lies. Convert it to NIfTI.")
        if header.get("SamplesPerPixel") != 1 or header.get("PhotometricInterpretation") == "PALETTE COLOR":
            raise InputError("it is a colour picture, not measured values. Use the original series.")
        if "MOSAIC" in (header.get("ImageType") or ()):
            raise InputError("it is a mosaic of slices. Convert the series to NIfTI.")
        return [_slice_of(file, header, frame) for frame in range(count)]


def _slice_of(file: Path, header: Dataset, frame: int) -> _Slice:
    position = dicom.numbers(_section(header, frame, "PlanePositionSequence"), "ImagePositionPatient")
    orientation = dicom.numbers(
        _section(header, frame, "PlaneOrientationSequence"), "ImageOrientationPatient"
    )
    if len(position) != 3 or len(orientation) != 6:
        raise InputError("its ImagePositionPatient or ImageOrientationPatient is missing. Export it again.")
    orientation = orientation.reshape(2, 3)
    if not np.allclose(orientation @ orientation.T, np.eye(2), atol=0.02):
        raise InputError("its ImageOrientationPatient is not two perpendicular directions. Export it again.")
    spacing = dicom.pixel_spacing(_section(header, frame, "PixelMeasuresSequence"))
    rescaling = _section(header, frame, "PixelValueTransformationSequence")
    return _Slice(file, frame, (header.Rows, header.Columns), position, orientation, spacing, rescaling)


def _section(header: Dataset, frame: int, keyword: str) -> Dataset:
    """Where a frame's attributes stand: in a functional group of an enhanced file, else in the header."""
    for groups, index in (("PerFrameFunctionalGroupsSequence", frame), ("SharedFunctionalGroupsSequence", 0)):
        if header.get(groups) and (section := header[groups].value[index].get(keyword)):
            return section[0]
    return header


def _sort(slices: list[_Slice]) -> list[_Slice]:
    """Order parallel slices along their normal, without the exact copies of a file."""
    model = slices[len(slices) // 2]
    for part in slices:
        for quality, matches in (
            ("size", part.size == model.size),
            ("orientation", np.allclose(part.orientation, model.orientation, atol=1e-3)),
            ("pixel spacing", np.allclose(part.spacing or 0, model.spacing or 0, rtol=1e-3)),
        ):
            if not matches:
                raise InputError(
                    f"{part.file.name} and {model.file.name} are of one series but differ in {quality}. "
                    "Keep one stack of slices in the folder."
                )
    normal = np.cross(*model.orientation)
    slices = sorted(slices, key=lambda part: part.position @ normal)
    ordered = slices[:1]
    for part in slices[1:]:
        last = ordered[-1]
        if (part.position - last.position) @ normal > _SAME_POSITION_MM:
            ordered.append(part)
        elif part.frame != last.frame or not filecmp.cmp(part.file, last.file, shallow=False):
            raise InputError(
                f"two slices lie at one position ({last.file.name} and {part.file.name}), "
                "as with several phases or echoes. Keep one stack of slices in the folder."
            )
    if len(ordered) == 1:
        raise InputError("its series has only one slice here. Put the whole series in one folder.")
    return ordered


def _affine(slices: list[_Slice]) -> np.ndarray:
    """The slice axis comes from the positions, so a gantry's tilt is kept and SliceThickness is not used."""
    positions = np.array([part.position for part in slices])
    step = (positions[-1] - positions[0]) / (len(slices) - 1)
    distance = np.linalg.norm(step)
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    even = positions[0] + np.arange(len(slices))[:, None] * step
    if np.linalg.norm(positions - even, axis=1).max() > _POSITION_TOLERANCE * distance:
        usual = np.sort(gaps)[(len(gaps) - 1) // 2]
        worst = int(np.abs(gaps - usual).argmax())
        raise InputError(
            f"slices are missing or unevenly spaced: a gap of {gaps[worst]:.3g} mm between "
            f"{slices[worst].file.name} and {slices[worst + 1].file.name}, where {usual:.3g} mm is usual. "
            "Export the whole series, or resample it to NIfTI."
        )
    first = slices[0]
    row_mm, column_mm = first.spacing or (1, 1)
    along_row, along_column = first.orientation
    through = step if first.spacing else step / distance
    affine = np.eye(4)
    affine[:3] = np.column_stack([along_row * column_mm, along_column * row_mm, through, first.position])
    return np.diag([-1, -1, 1, 1]) @ affine  # DICOM's patient axes are LPS.


def _stack(slices: list[_Slice]) -> np.ndarray:
    """Decode into one array, which keeps the stored type unless a slice is rescaled."""
    volume = None
    in_file_order = sorted(enumerate(slices), key=lambda item: (item[1].file, item[1].frame))
    for file, items in groupby(in_file_order, key=lambda item: item[1].file):
        with reading(file.name):
            for (index, part), stored in zip(items, read_frames(file), strict=True):
                values = rescale(stored, part.rescaling)
                dtype = stored.dtype if values is stored else np.dtype(np.float32)
                if volume is None:
                    volume = np.zeros((len(slices), *part.size), dtype)
                elif volume.dtype != dtype:
                    volume = volume.astype(np.float32, copy=False)
                volume[index] = values
    assert volume is not None
    return volume.T
