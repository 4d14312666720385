"""The way between a stack of slices, as a network sees it, and the array that its file stores."""

import itertools
import zlib
from typing import NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from nibabel import orientations
from nibabel.affines import apply_affine, voxel_sizes
from torch import Tensor

from afpe_monai.data.grids import source_indices

# Slices that are this much thicker than the pixels are wide are what the scanner acquired.
THICK = 1.2


class Source(NamedTuple):
    """A scan's own voxels as a stack `(rows, columns, slices or frames)`. All fields fit in the cache.

    Attributes:
        shape: Of the stack.
        spacing: Of the stack, in mm or pixels, and in seconds between frames.
        to_stored: The 4 × 4 matrix from an index of the stack to that of the file's array.
        affine: That of the file's array.
        timestamps: A video's, in seconds.
        reference: The stack of true labels, compressed.
    """

    path: str
    shape: list[int]
    spacing: list[float]
    to_stored: list[list[float]]
    stored_shape: list[int]
    affine: list[list[float]]
    timestamps: list[float] | None = None
    reference: Tensor | None = None

    @classmethod
    def of(cls, image: MetaTensor, order: list[int], in_mm: bool) -> "Source":
        """Of `image` once its axes are in `order`."""
        spacing = voxel_sizes(image.affine.numpy())[order]
        timestamps = image.meta.get("timestamps")
        return cls(
            image.meta["filename_or_obj"],
            [[*image.shape[1:], 1][axis] for axis in order],
            spacing.tolist() if in_mm else [1.0, 1.0, float(spacing[2])],
            source_indices(image)[:, [*order, 3]].round().tolist(),
            list(map(int, image.meta["spatial_shape"])),
            np.asarray(image.meta["original_affine"]).tolist(),
            None if timestamps is None else timestamps.tolist(),
        )

    @property
    def is_volume(self) -> bool:
        return len(self.stored_shape) == 3 and self.timestamps is None

    @property
    def voxel_size(self) -> float:
        """In ml for a volume, also if its gantry was tilted, and otherwise in mm² or pixels."""
        if self.is_volume:
            return abs(float(np.linalg.det(np.array(self.affine)[:3, :3]))) / 1000
        return self.spacing[0] * self.spacing[1]

    def with_reference(self, labels: np.ndarray) -> "Source":
        packed = bytearray(zlib.compress(np.ascontiguousarray(labels).data, level=1))
        return self._replace(reference=torch.frombuffer(packed, dtype=torch.uint8))

    def read_reference(self) -> np.ndarray:
        assert self.reference is not None
        return np.frombuffer(zlib.decompress(self.reference.numpy().data), np.uint8).reshape(self.shape)

    def stack_in(self, stored: np.ndarray) -> np.ndarray:
        """A view of the part of `stored`, an array like the file's, that is the stack."""
        to_stored = np.array(self.to_stored)
        ends = apply_affine(to_stored, list(itertools.product(*[(0, count - 1) for count in self.shape])))
        box = tuple(map(slice, ends.min(axis=0).astype(int), ends.max(axis=0).astype(int) + 1))
        turn = orientations.io_orientation(np.linalg.inv(to_stored))
        return orientations.apply_orientation(np.atleast_3d(stored)[box], turn)

    def as_stored(self, stack: np.ndarray) -> np.ndarray:
        """`stack` in the file's own order, with 0 where the reader cropped."""
        stored = np.zeros(self.stored_shape, stack.dtype)
        self.stack_in(stored)[:] = stack
        return stored


def stack_order(image: MetaTensor) -> list[int]:
    """The axes of `image` with that of its slices or frames last: the thickest, or else that to the head."""
    if "timestamps" in image.meta:
        return [1, 2, 0]
    across = 2 if (thick := thick_axis(image)) is None else thick
    return [*(axis for axis in range(3) if axis != across), across]


def thick_axis(image: MetaTensor, ratio: float = THICK) -> int | None:
    """The axis across a volume's acquired slices, or `None` if its voxels do not tell."""
    spacing = voxel_sizes(image.affine.numpy())
    return int(spacing.argmax()) if image.dim() == 4 and spacing.max() > ratio * np.median(spacing) else None
