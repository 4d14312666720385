"""DICOM SEG: frames that each hold one segment, or all labels, at one position."""

import logging
from collections import defaultdict
from pathlib import Path

import numpy as np
from pydicom import Dataset

from afpe_monai.data.readers import dicom
from afpe_monai.data.readers.frames import read_frames
from afpe_monai.data.readers.guards import check_image_size, check_volume_size, damaged
from afpe_monai.data.readers.layers import lay_out
from afpe_monai.data.readers.slices import Slice, affine_of, by_position, lie_at, slices_of
from afpe_monai.data.readers.stored import StoredVolume
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)


def read_seg(path: Path, header: Dataset) -> StoredVolume:
    """The segments by their numbers, on an even grid from the first slice that the file holds to the last."""
    check_image_size(header.Rows, header.Columns)
    slices = slices_of(path, header)
    groups = by_position(slices)
    indices, step = _grid([group[0] for group in groups], path)
    shape = (int(indices[-1]) + 1, header.Rows, header.Columns)
    check_volume_size(shape[::-1])
    index_of = {part: int(index) for index, group in zip(indices, groups, strict=True) for part in group}
    if any(not np.allclose(part.position, group[0].position, atol=0.1) for group in groups for part in group):
        raise InputError("its frames are shifted within one plane. Convert it to NIfTI or NRRD.")
    if header.get("SegmentationType") == "LABELMAP":
        layers = np.zeros((1, *shape), np.uint16)
        for part, frame in zip(slices, read_frames(path), strict=True):
            layers[0, index_of[part]] = np.where(frame == dicom.number(header, "PixelPaddingValue"), 0, frame)
    else:
        layers = lay_out(_segments(path, header, slices, index_of), shape)
    affine, has_spacing = affine_of(groups[0][0], step), slices[0].spacing is not None
    return StoredVolume(layers.transpose(0, 3, 2, 1), affine, has_spacing, "SEG", label_names=_names(header))


def _grid(planes: list[Slice], name: Path) -> tuple[np.ndarray, np.ndarray]:
    """Each plane's index, and the step between neighbours. Empty slices are often left out of the file."""
    measures = planes[0].section("PixelMeasuresSequence")
    stated, thickness = (
        abs(dicom.number(measures, key) or 0) for key in ("SpacingBetweenSlices", "SliceThickness")
    )
    normal = np.cross(*planes[0].orientation)
    if len(planes) == 1:
        if not (stated or thickness):
            logger.warning("%s: its one slice states no thickness, so 1 mm is assumed.", name)
        return np.zeros(1), normal * (stated or thickness or 1)
    positions = np.array([part.position for part in planes])
    depths = (positions - positions[0]) @ normal
    nearest = np.diff(depths).min()
    # Slices a whole number of thicknesses apart have empty ones between them.
    is_sparse = thickness and abs(nearest / thickness - round(nearest / thickness)) < 0.01
    for distance in filter(None, (stated, thickness if is_sparse else 0, nearest, thickness)):
        indices = np.cumsum([0, *np.rint(np.diff(depths) / distance)])
        if (np.diff(indices) > 0).all() and lie_at(positions, indices):
            if distance != stated and np.diff(indices).min() > 1:
                logger.warning(
                    "%s: it states no slice distance, so its thickness (%.3g mm) is used.", name, distance
                )
            return indices, (positions[-1] - positions[0]) / indices[-1]
    raise InputError("its slices lie on no even grid. Convert it to NIfTI or NRRD, as with 3D Slicer.")


def _segments(
    path: Path, header: Dataset, slices: list[Slice], index_of: dict[Slice, int]
) -> dict[int, np.ndarray]:
    """The flat indices of each segment's voxels."""
    is_fractional = header.get("SegmentationType") == "FRACTIONAL"
    full = (dicom.number(header, "MaximumFractionalValue") or 255) if is_fractional else 1
    parts = defaultdict(list)
    has_fractions = False
    for part, frame in zip(slices, read_frames(path), strict=True):
        number = dicom.number(part.section("SegmentIdentificationSequence"), "ReferencedSegmentNumber")
        if not number or not 0 < number < 2**16:
            raise damaged(f"frame {part.frame + 1} names no segment")
        has_fractions |= is_fractional and bool(((frame > 0) & (frame < full)).any())
        voxels = np.flatnonzero(frame >= full / 2) + index_of[part] * frame.size
        parts[int(number)].append(voxels.astype(np.int32))
    if has_fractions:
        logger.warning(
            "%s: its segments hold fractions, so voxels of one half or more count as inside.", path
        )
    return {label: np.concatenate(voxels) for label, voxels in parts.items()}


def _names(header: Dataset) -> dict[int, str]:
    background = (0, None, dicom.number(header, "PixelPaddingValue"))
    return {
        int(segment.SegmentNumber): str(segment.SegmentLabel)
        for segment in dicom.items(header, "SegmentSequence")
        if dicom.number(segment, "SegmentNumber") not in background and segment.get("SegmentLabel")
    }
