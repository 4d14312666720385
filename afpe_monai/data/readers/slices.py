"""Where each frame of a DICOM file lies, and what tells it from another at the same place."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom import Dataset

from afpe_monai.data.readers import dicom
from afpe_monai.data.readers.stored import LPS_TO_RAS
from afpe_monai.errors import InputError

SAME_POSITION_MM = 1e-3
POSITION_TOLERANCE = 0.2  # Of the slice distance. Scanners round; a missing slice gives at least 1/3.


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

    def section(self, keyword: str) -> Dataset:
        return _section(self.header, self.frame, keyword)


def slices_of(file: Path, header: Dataset) -> list[Slice]:
    count = dicom.frame_count(header)
    if count > 1 and len(dicom.items(header, "PerFrameFunctionalGroupsSequence")) != count:
        raise InputError("it does not state where each of its frames lies. Convert it to NIfTI.")
    if header.SamplesPerPixel != 1:
        raise InputError("it is a colour picture, not measured values. Use the original series.")
    if "MOSAIC" in dicom.words(header, "ImageType"):
        raise InputError("it is a mosaic of slices. Convert the series to NIfTI.")
    return [_slice_of(file, header, frame) for frame in range(count)]


def _slice_of(file: Path, header: Dataset, frame: int) -> Slice:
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
    return Slice(file, header, frame, position, orientation, spacing)


def _section(header: Dataset, frame: int, keyword: str) -> Dataset:
    """Where a frame's attributes stand: in a functional group of an enhanced file, else in the header."""
    for name, index in (("PerFrameFunctionalGroupsSequence", frame), ("SharedFunctionalGroupsSequence", 0)):
        if (groups := dicom.items(header, name)) and (section := dicom.items(groups[index], keyword)):
            return section[0]
    return header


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
                    "Keep one stack of slices in the folder."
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
