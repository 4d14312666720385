"""Label maps from DICOM SEG and RTSTRUCT.

SEG is not read through highdicom, which drops a gantry's tilt and, where no slice distance is stated,
thickens the slices to close the gaps between them.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from pydicom import Dataset

from afpe_monai.data.readers import dicom
from afpe_monai.data.readers.dicom.frames import read_frames
from afpe_monai.data.readers.dicom.series import series_headers
from afpe_monai.data.readers.dicom.stack import (
    POSITION_TOLERANCE,
    Slice,
    affine_of,
    by_position,
    layout_of,
    lie_at,
    slices_of,
)
from afpe_monai.data.readers.formats import list_folder, looks_like_dicom, walk
from afpe_monai.data.readers.guards import check_image_size, check_volume_size, damaged, reading
from afpe_monai.data.readers.stored import LPS_TO_RAS, StoredVolume, lay_out
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)

_FINEST_PIXEL_MM = 0.25
_WIDEST_GRID = 1024
_FILES_TRIED = 3  # In each other folder.
_PLANE_TOLERANCE_MM = 0.2
_PUT_BESIDE = "Put it in its series' folder, or in a folder beside that."

Contours = list[tuple[int, np.ndarray]]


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


def read_rtstruct(path: Path, header: Dataset) -> StoredVolume:
    """The regions by their numbers. Without their series nearby, on a fine grid around the contours."""
    rois = {int(roi.ROINumber): roi for roi in dicom.items(header, "StructureSetROISequence")}
    labels = {number: number if number > 0 else max(*rois, 0) + 1 - number for number in rois}
    contours = [(labels[number], points) for number, points in _closed_contours(header)]
    if not contours:
        raise InputError("it holds no closed contour.")
    if series := _referenced_series(path, header):
        (stack, *_), sampled, affine, _ = layout_of(series_headers(series), series, acquisition=0)
        planes = [affine_of(part, np.cross(*part.orientation)) for part in stack]
        size = stack[0].size
    else:
        affine, size, count = _fine_grid(contours)
        planes, sampled = [affine @ from_matvec(np.eye(3), [0, 0, index]) for index in range(count)], None
    layers = lay_out(_fill(contours, np.linalg.inv(planes), size), (len(planes), *size))
    if sampled is not None:
        layers = layers[:, np.rint(sampled).astype(int)]
    names = {labels[number]: str(roi.ROIName) for number, roi in rois.items() if roi.get("ROIName")}
    return StoredVolume(layers.transpose(0, 3, 2, 1), affine, True, "RTSTRUCT", label_names=names)


def _closed_contours(header: Dataset) -> Iterator[tuple[int, np.ndarray]]:
    """Each outline's region, and its points in RAS. Markers and open lines enclose nothing."""
    for region in dicom.items(header, "ROIContourSequence"):
        for contour in dicom.items(region, "ContourSequence"):
            if str(contour.get("ContourGeometricType")).startswith("CLOSED"):
                points = dicom.numbers(contour, "ContourData")
                if len(points) != 3 * int(contour.NumberOfContourPoints):
                    raise damaged("a contour lacks some of its points")
                if len(points) >= 9:
                    yield int(region.ReferencedROINumber), apply_affine(LPS_TO_RAS, points.reshape(-1, 3))


def _referenced_series(path: Path, header: Dataset) -> Path | None:
    """A file of it: in the same folder, or in one above, below or beside it."""
    uids = {
        series.get("SeriesInstanceUID")
        for frame in dicom.items(header, "ReferencedFrameOfReferenceSequence")
        for study in dicom.items(frame, "RTReferencedStudySequence")
        for series in dicom.items(study, "RTReferencedSeriesSequence")
    } - {None, ""}
    for file in _files_near(path.absolute().parent) if uids else ():
        with suppress(InputError), reading(file):
            other = dicom.read_header(file)
            if other.get("SeriesInstanceUID") in uids and dicom.kind_of(other) == "volume":
                return file
    return None


def _files_near(folder: Path) -> Iterator[Path]:
    with suppress(OSError):
        files, below = list_folder(folder)
        yield from filter(looks_like_dicom, files)
        for other in (folder.parent, *below, *list_folder(folder.parent)[1]):
            yield from filter(looks_like_dicom, next(walk(other), [])[:_FILES_TRIED])


def _fine_grid(contours: Contours) -> tuple[np.ndarray, tuple[int, int], int]:
    """The affine, rows and columns, and slices of a grid that has a slice in each contour's plane."""
    largest = max((points for _, points in contours), key=lambda points: np.ptp(points, axis=0).sum())
    normal = np.linalg.svd(largest - largest.mean(axis=0), full_matrices=False)[2][2]
    across = np.cross(normal, np.eye(3)[np.abs(normal).argmin()])
    across /= np.linalg.norm(across)
    axes = np.column_stack([across, np.cross(normal, across), normal])
    points = np.concatenate([points for _, points in contours]) @ axes
    gaps = np.diff(np.sort([(points @ normal).mean() for _, points in contours]))
    if not len(gaps := gaps[gaps > _PLANE_TOLERANCE_MM]):
        raise InputError(f"its contours lie in one plane, and its series is not found. {_PUT_BESIDE}")
    steps = int(np.rint(gaps / np.sort(gaps[gaps < 1.5 * gaps.min()]).mean()).sum())
    extent = np.ptp(points, axis=0)
    pixel = max(extent[:2].max() / _WIDEST_GRID, _FINEST_PIXEL_MM)
    columns, rows = map(int, np.ceil(extent[:2] / pixel) + 2)
    check_volume_size((columns, rows, steps + 1))
    origin = axes @ (points.min(axis=0) - [pixel / 2, pixel / 2, 0])
    return from_matvec(axes * [pixel, pixel, gaps.sum() / steps], origin), (rows, columns), steps + 1


def _fill(contours: Contours, to_planes: np.ndarray, size: tuple[int, int]) -> dict[int, np.ndarray]:
    """Each label's flat indices. A contour inside another is a hole: the even-odd rule of PS3.3 C.8.8.6."""
    gap = np.abs(np.diff(to_planes[:, 2, 3])).min()
    outlines = defaultdict(list)
    for label, points in contours:
        index = int(np.abs(to_planes[:, 2] @ [*points.mean(axis=0), 1]).argmin())
        in_plane = apply_affine(to_planes[index], points)
        if np.abs(in_plane[:, 2]).max() > POSITION_TOLERANCE * gap:
            raise InputError(
                f"a contour of region {label} lies on none of the slices. "
                f"It needs its whole series. {_PUT_BESIDE}"
            )
        outlines[label, index].append(in_plane[:, :2])
    parts = defaultdict(list)
    for (label, index), polygons in outlines.items():
        parts[label].append(np.flatnonzero(_inside(polygons, size)) + index * size[0] * size[1])
    return {label: np.concatenate(voxels) for label, voxels in parts.items()}


def _inside(polygons: list[np.ndarray], size: tuple[int, int]) -> np.ndarray:
    """The pixels whose centres lie inside an odd number of `polygons`, which list columns and rows."""
    from matplotlib.path import Path as Polygon

    inside = np.zeros(size, bool)
    for polygon in polygons:
        low, high = (
            np.clip(np.ceil(end), 0, size[::-1]).astype(int) for end in (polygon.min(0), polygon.max(0))
        )
        rows, columns = np.mgrid[low[1] : high[1], low[0] : high[0]].reshape(2, -1)
        # A centre that lies on an outline counts on one side only, so that areas are not biased.
        inside[rows, columns] ^= Polygon(polygon).contains_points(np.column_stack([columns, rows]) + 1e-6)
    return inside
