"""Stacking a DICOM series into a volume."""

import logging
import math
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from afpe_monai.data.readers import dicom
from afpe_monai.data.readers.channels import split_acquisitions, split_channels
from afpe_monai.data.readers.display import rescale
from afpe_monai.data.readers.formats import looks_like_dicom
from afpe_monai.data.readers.frames import read_frames
from afpe_monai.data.readers.guards import check_volume_size, reading
from afpe_monai.data.readers.notes import name_a_few
from afpe_monai.data.readers.series import Headers, select_series
from afpe_monai.data.readers.slices import (
    POSITION_TOLERANCE,
    Slice,
    affine_of,
    by_position,
    lie_at,
    slices_of,
)
from afpe_monai.data.readers.stored import StoredVolume
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)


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
    )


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
    if len(groups) == 1:
        raise InputError("its series has only one slice here. Put the whole series in one folder.")
    stacks = split_channels(groups, name)
    positions = np.array([part.position for part in stacks[0]])
    sampled = None if lie_at(positions, np.arange(len(positions))) else _even_sampling(stacks[0], name)
    count = len(positions if sampled is None else sampled)
    check_volume_size((*stacks[0][0].size[::-1], count), len(stacks))
    affine = affine_of(stacks[0][0], (positions[-1] - positions[0]) / (count - 1))
    return Layout(stacks, sampled, affine, len(repeats))


def _positions(headers: Headers) -> list[list[Slice]]:
    first = next(iter(headers.values()))
    check_volume_size((first.Columns, first.Rows, sum(map(dicom.frame_count, headers.values()))))
    slices = []
    for file, header in headers.items():
        with reading(file.name):
            if header.PhotometricInterpretation == "PALETTE COLOR":
                raise InputError("it is a colour picture, not measured values. Use the original series.")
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
    for index, place in enumerate(sampled):
        weight = place % 1
        result[:, index] = (1 - weight) * values[:, math.floor(place)] + weight * values[:, math.ceil(place)]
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
