"""Stacking a DICOM series into a volume, with a channel for each echo, phase or acquisition."""

import filecmp
import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydicom import Dataset
from scipy.optimize import linear_sum_assignment

from afpe_monai.data.readers import dicom
from afpe_monai.data.readers.dicom.frames import read_frames, rescale
from afpe_monai.data.readers.dicom.series import Headers, select_series
from afpe_monai.data.readers.formats import looks_like_dicom
from afpe_monai.data.readers.guards import check_volume_size, name_a_few, reading
from afpe_monai.data.readers.stored import LPS_TO_RAS, StoredVolume
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)

SAME_POSITION_MM = 1e-3
POSITION_TOLERANCE = 0.2  # Of the slice distance. Scanners round; a missing slice gives at least 1/3.
# Each element, and its functional group in an enhanced file. The first that differs decides.
_ORDER = {
    "EchoTime": "MREchoSequence",
    "EffectiveEchoTime": "MREchoSequence",
    "EchoNumbers": "MREchoSequence",
    "DiffusionBValue": "MRDiffusionSequence",
    "TemporalPositionIdentifier": "FrameContentSequence",
    "TemporalPositionIndex": "FrameContentSequence",
    "TriggerTime": "CardiacSynchronizationSequence",
    "NominalCardiacTriggerDelayTime": "CardiacSynchronizationSequence",
    "NominalPercentageOfCardiacPhase": "CardiacSynchronizationSequence",
    "FrameReferenceTime": "FrameContentSequence",
    "AcquisitionNumber": "FrameContentSequence",
    "FrameAcquisitionNumber": "FrameContentSequence",
    "AcquisitionDate": "FrameContentSequence",
    "AcquisitionTime": "FrameContentSequence",
}
_REPEATS = {"FrameReferenceTime", *(name for name in _ORDER if "Acquisition" in name)}
_CONTRASTS = {
    **dict.fromkeys(("EchoTime", "EffectiveEchoTime", "EchoNumbers"), "echo"),
    "DiffusionBValue": "b-value",
}
_HINT = "Keep one stack of slices in the folder."


@dataclass(frozen=True, eq=False)
class Slice:
    file: Path
    header: Dataset
    frame: int
    position: np.ndarray
    orientation: np.ndarray
    spacing: tuple[float, float] | None

    @property
    def size(self) -> tuple[int, int]:
        return self.header.Rows, self.header.Columns

    @property
    def trigger_time(self) -> float | None:
        return dicom.trigger_time(self.header, self.frame)

    def section(self, keyword: str) -> Dataset:
        return dicom.section(self.header, self.frame, keyword)


class Layout(NamedTuple):
    """Where a series' slices go.

    Attributes:
        stacks: Each channel's slices, in order.
        sampled: For a series with two slice steps, the fractional slice at each index of the even grid.
        acquisitions: How many of the stacks are repeats of one scan; 1 if they are echoes or phases.
    """

    stacks: list[list[Slice]]
    sampled: np.ndarray | None
    affine: np.ndarray
    acquisitions: int


def read_series(path: Path, holds_labels: bool, acquisition: int | None = None) -> StoredVolume:
    """Read the only series in a folder, or the series of a file, as (channels, columns, rows, slices)."""
    headers, left_out = select_series(path)
    stacks, sampled, affine, acquisitions = layout_of(headers, path, acquisition)
    first = stacks[0][0]
    values = _decode([part for stack in stacks for part in stack]).reshape(len(stacks), -1, *first.size)
    if sampled is not None:
        values = values[:, np.rint(sampled).astype(int)] if holds_labels else _interpolate(values, sampled)
    if left_out:
        names = name_a_few([file.name for file in left_out])
        logger.warning("%s: planning images and screenshots in its series are skipped: %s.", path, names)
    return StoredVolume(
        values.transpose(0, 3, 2, 1),
        affine,
        first.spacing is not None,
        dicom.modality(first.header),
        acquisitions=acquisitions,
        trigger_times=_trigger_times(stacks),
        differs_in=_difference_between([stack[0] for stack in stacks]),
        body_size=dicom.body_size(first.header),
        frame_of_reference=str(first.header.get("FrameOfReferenceUID") or ""),
    )


def _trigger_times(stacks: list[list[Slice]]) -> tuple[float, ...]:
    times = np.array([[part.trigger_time for part in stack] for stack in stacks], float)
    return tuple(np.median(times, axis=1).tolist()) if np.isfinite(times).all() else ()


def _difference_between(parts: list[Slice]) -> str:
    """What but time tells the images at one position apart, or ""."""
    for keyword, name in _CONTRASTS.items():
        if len({round(dicom.number(part.section(_ORDER[keyword]), keyword) or 0, 1) for part in parts}) > 1:
            return name
    return "image type" * (len(set(map(_image_type, parts))) > 1)


def count_acquisitions(path: Path) -> int:
    """Count the repeated acquisitions in a DICOM series, such as a CT's contrast phases, from its headers.

    Args:
        path: What `read_volume` takes.

    Returns:
        1 for any other scan, for echoes, b-values and cardiac phases, and for what cannot be read.
    """
    path = Path(path)
    with suppress(InputError), reading(path):
        if path.is_dir() or looks_like_dicom(path):
            return len(split_acquisitions(_positions(select_series(path)[0])))
    return 1


def layout_of(headers: Headers, name: Path, acquisition: int | None = None) -> Layout:
    groups = _positions(headers)
    repeats = split_acquisitions(groups)
    if acquisition is not None:
        if acquisition not in range(len(repeats)):
            raise InputError(f"it holds {len(repeats)} acquisition(s), so none has the index {acquisition}.")
        groups, repeats = by_position(repeats[acquisition]), [repeats[acquisition]]
    first = groups[0][0]
    normal = np.cross(*first.orientation)
    thickness = dicom.number(first.section("PixelMeasuresSequence"), "SliceThickness")
    if len(groups) == 1 and not (thickness and _has_phases(groups[0])):
        raise InputError("its series has only one slice here. Put the whole series in one folder.")
    stacks = split_channels(groups, name)
    if len(groups) == 1:
        return Layout(stacks, None, affine_of(first, normal * thickness), len(repeats))
    positions = np.array([part.position for part in stacks[0]])
    if _has_phases([stack[0] for stack in stacks]) and (lined_up := _lined_up(positions, normal)) is not None:
        affine = affine_of(replace(first, position=lined_up[0]), np.diff(lined_up, axis=0).mean(axis=0))
        check_volume_size((*first.size[::-1], len(positions)), len(stacks))
        logger.warning("%s: some of its slices lie aside in their plane, and are stacked as they are.", name)
        return Layout(stacks, None, affine, len(repeats))
    sampled = None if lie_at(positions, np.arange(len(positions))) else _even_sampling(stacks[0], name)
    count = len(positions if sampled is None else sampled)
    check_volume_size((*stacks[0][0].size[::-1], count), len(stacks))
    affine = affine_of(stacks[0][0], (positions[-1] - positions[0]) / (count - 1))
    return Layout(stacks, sampled, affine, len(repeats))


def _has_phases(group: Sequence[Slice]) -> bool:
    """Whether the images at one position are a cine's, each at its own time."""
    times = {part.trigger_time for part in group}
    return None not in times and len(times) == len(group) > 1


def _lined_up(positions: np.ndarray, normal: np.ndarray) -> np.ndarray | None:
    """The positions of slices that are evenly deep, but aside of each other by less than that distance.

    Each slice of a cine has a breath-hold of its own, which moves the heart as far. No volume changes.
    """
    indices, depths = np.arange(len(positions)), np.outer(positions @ normal, normal)
    lined_up = depths + np.median(positions - depths, axis=0)
    aside = np.linalg.norm(positions - lined_up, axis=1).max()
    is_near = aside <= np.linalg.norm(depths[1] - depths[0])
    return lined_up if is_near and lie_at(lined_up, indices) and not lie_at(positions, indices) else None


def _positions(headers: Headers) -> list[list[Slice]]:
    first = next(iter(headers.values()))
    check_volume_size((first.Columns, first.Rows, sum(map(dicom.frame_count, headers.values()))))
    slices = []
    for file, header in headers.items():
        with reading(file.name):
            slices += slices_of(file, header)
    return by_position(slices)


def _even_sampling(stack: list[Slice], name: Path) -> np.ndarray:
    """For a scan with two slice steps, the fractional index of each slice of an even grid with its ends."""
    positions = np.array([part.position for part in stack])
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    depths = np.cumsum([0, *gaps])
    if not (_has_two_steps(gaps) and lie_at(positions, depths / gaps.min())):
        usual = np.sort(gaps)[(len(gaps) - 1) // 2]
        worst = int(np.abs(gaps - usual).argmax())
        raise InputError(
            f"slices are missing or unevenly spaced: a gap of {gaps[worst]:.3g} mm between "
            f"{stack[worst].file.name} and {stack[worst + 1].file.name}, where {usual:.3g} mm is usual. "
            "Export the whole series, or resample it to NIfTI."
        )
    count = math.ceil(depths[-1] / min(gaps[0], gaps[-1]) - POSITION_TOLERANCE) + 1
    check_volume_size((*stack[0].size, count))
    logger.warning(
        "%s: its slices are %.3g mm apart, then %.3g mm, so it is resampled to %.3g mm.",
        name,
        gaps[0],
        gaps[-1],
        depths[-1] / (count - 1),
    )
    return np.interp(np.linspace(0, depths[-1], count), depths, np.arange(len(stack)))


def _has_two_steps(gaps: np.ndarray) -> bool:
    """Two runs of at least two equal gaps, with at most one gap between them that is no wider than both."""
    tolerance = POSITION_TOLERANCE / 2 * min(gaps[0], gaps[-1])
    leading, trailing = (
        int(np.cumprod(np.abs(run - run[0]) <= tolerance).sum()) for run in (gaps, gaps[::-1])
    )
    between = gaps[leading : len(gaps) - trailing]
    return bool(
        min(leading, trailing) >= 2
        and abs(gaps[0] - gaps[-1]) > tolerance
        and len(between) <= 1
        and (between <= max(gaps[0], gaps[-1])).all()
    )


def _interpolate(values: np.ndarray, sampled: np.ndarray) -> np.ndarray:
    """Linearly and slice by slice, since SciPy would hold the whole volume as float64 several times."""
    result = np.empty((len(values), len(sampled), *values.shape[2:]), np.float32)
    for index, fraction in enumerate(sampled):
        before, after, weight = values[:, math.floor(fraction)], values[:, math.ceil(fraction)], fraction % 1
        result[:, index] = (1 - weight) * before + weight * after
    return result


def _decode(slices: list[Slice]) -> np.ndarray:
    """Decode into one array, which keeps the stored type unless a slice is rescaled."""
    volume = None
    in_file_order = sorted(enumerate(slices), key=lambda item: (item[1].file, item[1].frame))
    for file, items in groupby(in_file_order, key=lambda item: item[1].file):
        with reading(file.name):
            for (index, part), stored in zip(items, read_frames(file), strict=True):
                values = rescale(stored, part.section("PixelValueTransformationSequence"))
                dtype = stored.dtype if values is stored else np.dtype(np.float32)
                if volume is None:
                    volume = np.zeros((len(slices), *part.size), dtype)
                elif volume.dtype != dtype:
                    volume = volume.astype(np.float32, copy=False)
                volume[index] = values
    assert volume is not None
    return volume


def slices_of(file: Path, header: Dataset) -> list[Slice]:
    count = dicom.frame_count(header)
    if count > 1 and len(dicom.items(header, "PerFrameFunctionalGroupsSequence")) != count:
        raise InputError("it does not state where each of its frames lies. Convert it to NIfTI.")
    if header.SamplesPerPixel != 1 or (
        header.PhotometricInterpretation == "PALETTE COLOR" and not dicom.is_segmentation(header)
    ):
        raise InputError("it is a colour image, not measured values. Use the original series.")
    if "MOSAIC" in dicom.words(header, "ImageType"):
        raise InputError("it is a mosaic of slices. Convert the series to NIfTI.")
    return [_slice_of(file, header, frame) for frame in range(count)]


def _slice_of(file: Path, header: Dataset, frame: int) -> Slice:
    position = dicom.numbers(dicom.section(header, frame, "PlanePositionSequence"), "ImagePositionPatient")
    orientation = dicom.numbers(
        dicom.section(header, frame, "PlaneOrientationSequence"), "ImageOrientationPatient"
    )
    if len(position) != 3 or len(orientation) != 6:
        raise InputError("its ImagePositionPatient or ImageOrientationPatient is missing. Export it again.")
    orientation = orientation.reshape(2, 3)
    if not np.allclose(orientation @ orientation.T, np.eye(2), atol=0.02):
        raise InputError("its ImageOrientationPatient is not two perpendicular directions. Export it again.")
    spacing = dicom.pixel_spacing(dicom.section(header, frame, "PixelMeasuresSequence"))
    return Slice(file, header, frame, position, orientation, spacing)


def by_position(slices: Sequence[Slice]) -> list[list[Slice]]:
    """Parallel slices in order along their normal, with those at one position together."""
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
                    + _HINT
                )
    normal = np.cross(*model.orientation)
    groups: list[list[Slice]] = []
    for part in sorted(slices, key=lambda part: part.position @ normal):
        if not groups or (part.position - groups[-1][0].position) @ normal > SAME_POSITION_MM:
            groups.append([])
        groups[-1].append(part)
    return groups


def lie_at(positions: np.ndarray, indices: np.ndarray) -> bool:
    """Whether slices lie at these indices of an even grid that runs from the first to the last."""
    step = (positions[-1] - positions[0]) / indices[-1]
    errors = np.linalg.norm(positions - positions[0] - indices[:, None] * step, axis=1)
    return bool(errors.max() <= POSITION_TOLERANCE * np.linalg.norm(step))


def affine_of(first: Slice, step: np.ndarray) -> np.ndarray:
    """From (column, row, slice) to RAS. `step` leads from slice to slice, so a gantry's tilt is kept."""
    row_mm, column_mm = first.spacing or (1, 1)
    along_row, along_column = first.orientation
    through = step if first.spacing else step / np.linalg.norm(step)
    affine = np.eye(4)
    affine[:3] = np.column_stack([along_row * column_mm, along_column * row_mm, through, first.position])
    return LPS_TO_RAS @ affine


def split_channels(groups: list[list[Slice]], name: Path) -> list[list[Slice]]:
    """One stack for each channel, from the slices at each position. Exact copies of a file are left out."""
    groups = _without_retakes([_without_copies(group) for group in groups], name)
    fullest, emptiest = max(groups, key=len), min(groups, key=len)
    if len(fullest) == 1:
        return [[group[0] for group in groups]]
    if len(emptiest) < len(fullest):
        raise InputError(
            f"{len(fullest)} slices lie at the position of {fullest[0].file.name}, "
            f"but {len(emptiest)} at that of {emptiest[0].file.name}, so a phase or an echo is incomplete. "
            "Export the whole series."
        )
    keys = _stated_keys([part for group in groups for part in group])
    if _find_tie(groups, keys):
        for part in keys:
            keys[part] += (dicom.number(part.header, "InstanceNumber") or 0, part.frame)
        if tie := _find_tie(groups, keys):
            raise InputError(
                f"two slices lie at one position ({tie[0].file.name} and {tie[1].file.name}), "
                f"and no echo, time or number tells them apart. {_HINT}"
            )
        logger.warning("%s: no echo or time tells its stacks apart, so they are ordered by number.", name)
    for group in groups:
        _check_same_place(group)
    return [
        list(stack) for stack in zip(*(sorted(group, key=keys.__getitem__) for group in groups), strict=True)
    ]


def _without_retakes(groups: list[list[Slice]], name: Path) -> list[list[Slice]]:
    """A cine in which no position has more images than most. Of a slice that was taken again, the last."""
    count = min(statistics.multimode(map(len, groups)))
    usual = [group for group in groups if len(group) == count]
    if all(map(_holds_two_cines, usual)):
        raise InputError(f"it holds two cines of the same slices, under one description. {_HINT}")
    if len(groups) < 3 or not all(map(_has_phases, usual)):
        return groups
    times = np.median(
        np.sort(np.array([[part.trigger_time for part in own] for own in usual], float)), axis=0
    )
    kept = [_nearest_to(times, group) if len(group) > count else group for group in groups]
    pairs = zip(groups, kept, strict=True)
    if extra := [part.file.name for group, own in pairs for part in group if part not in own]:
        logger.warning(
            "%s: %d extra image(s) of its cine are skipped: %s.", name, len(extra), name_a_few(extra)
        )
    return kept


def _holds_two_cines(group: list[Slice]) -> bool:
    """Whether two series each run through the beat, as at rest and under stress."""
    series = defaultdict(list)
    for part in group:
        series[part.header.get("SeriesInstanceUID")].append(part)
    return sum(map(_has_phases, series.values())) > 1 and not _difference_between(group)


def _nearest_to(times: np.ndarray, group: list[Slice]) -> list[Slice]:
    def order(part: Slice) -> tuple:
        keywords = ("SeriesNumber", "AcquisitionNumber", "InstanceNumber")
        return *(dicom.number(part.header, keyword) or 0 for keyword in keywords), part.frame

    group = sorted(group, key=order)
    if len(group) % len(times) == 0 and _has_phases(group[-len(times) :]):
        return group[-len(times) :]
    own = np.nan_to_num(np.array([part.trigger_time for part in group], float), nan=1e6)
    return [group[index] for index in linear_sum_assignment(np.abs(own[:, None] - times))[0]]


def split_acquisitions(groups: list[list[Slice]]) -> list[list[Slice]]:
    """The slices of each repeated acquisition, in order of time. Echoes or phases are one acquisition."""
    groups = [_without_copies(group) for group in groups]
    slices, repeats = [part for group in groups for part in group], [group for group in groups if group[1:]]
    if len(repeats) < 2 or any(len(set(map(_contrast, group))) > 1 for group in repeats):
        return [slices]
    header = slices[0].header
    if (dicom.number(header, "CardiacNumberOfImages") or 0) > 1 or "DIFFUSION" in _image_type(slices[0]):
        return [slices]
    keys = _stated_keys(slices)
    if _find_tie(groups, keys):
        return [slices]
    if len(set(map(len, groups))) == 1:
        return list(map(list, zip(*(sorted(group, key=keys.__getitem__) for group in groups), strict=True)))
    # They cover different lengths of the body, so only their numbers say which slices belong together.
    numbers: dict[Slice, tuple] = {
        part: (dicom.number(part.header, "AcquisitionNumber") or 0,) for part in slices
    }
    if _find_tie(groups, numbers):
        return [slices]
    return [[part for part in slices if numbers[part] == number] for number in sorted(set(numbers.values()))]


def _contrast(part: Slice) -> tuple:
    """What tells echoes, b-values, phases and Dixon images apart."""
    stated = (
        dicom.number(part.section(group), name) for name, group in _ORDER.items() if name not in _REPEATS
    )
    return (*stated, _image_type(part))


def _find_tie(groups: list[list[Slice]], keys: dict[Slice, tuple]) -> list[Slice] | None:
    return next((group for group in groups if len({keys[part] for part in group}) < len(group)), None)


def _without_copies(group: list[Slice]) -> list[Slice]:
    kept: list[Slice] = []
    for part in group:
        if not any(_is_copy(part, other) for other in kept):
            kept.append(part)
    return kept


def _is_copy(part: Slice, other: Slice) -> bool:
    return (
        part.frame == other.frame
        and part.header.get("SOPInstanceUID") == other.header.get("SOPInstanceUID")
        and filecmp.cmp(part.file, other.file, shallow=False)
    )


def _stated_keys(slices: list[Slice]) -> dict[Slice, tuple]:
    """What orders each slice: the elements that every slice states, then the type, as for Dixon images."""
    columns = [[dicom.number(part.section(group), name) for part in slices] for name, group in _ORDER.items()]
    complete = [column for column in columns if None not in column]
    return {
        part: (*(column[index] for column in complete), _image_type(part))
        for index, part in enumerate(slices)
    }


def _image_type(part: Slice) -> tuple[str, ...]:
    frame_type = dicom.words(part.section("MRImageFrameTypeSequence"), "FrameType")
    return tuple(frame_type or dicom.words(part.header, "ImageType"))


def _check_same_place(group: list[Slice]) -> None:
    tolerance = POSITION_TOLERANCE * min(group[0].spacing or (1,))
    for part in group:
        if np.linalg.norm(part.position - group[0].position) > tolerance:
            raise InputError(
                f"{part.file.name} and {group[0].file.name} are shifted within one plane. {_HINT}"
            )
