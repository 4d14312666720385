"""Looking into label maps, in one pass however many labels they hold."""

import logging
import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import ndimage

from afpe_monai.data.readers.guards import name_a_few
from afpe_monai.errors import InputError

if TYPE_CHECKING:  # `afpe-monai feret` starts without MONAI.
    from monai.data import MetaTensor

logger = logging.getLogger(__name__)

MAX_LABELS = 1000
MAX_LISTED_VALUE = 2**16  # `find_objects` makes a list as long as the greatest value.

Box = tuple[slice, ...]


class Region(NamedTuple):
    """A bounding box, and which of its voxels are foreground."""

    box: Box
    marked: np.ndarray


class Labels:
    """A mask `(layers, x, y, z)` in which each label has one value, and lies in one layer."""

    def __init__(self, layers: np.ndarray, name: str) -> None:
        self.layers, self.name = layers, name

    @cached_property
    def boxes(self) -> dict[int, Box]:
        """Each label's box, in rising order. A box's first slice picks the layer."""
        values = self.layers.view(np.uint8) if self.layers.dtype == bool else self.layers
        if values.dtype.kind != "f" and values.min() >= 0 and values.max() <= MAX_LISTED_VALUE:
            return {label: box for label, box in enumerate(ndimage.find_objects(values), start=1) if box}
        labels = np.unique(values)
        boxes = ndimage.find_objects(np.searchsorted(labels, values) + 1)
        return {int(label): box for label, box in zip(labels, boxes, strict=True) if label}

    def labels(self) -> list[int]:
        labels = list(self.boxes)
        if not labels:
            raise InputError(f"{self.name} is empty: it marks no voxel.")
        if len(labels) > MAX_LABELS or labels[0] < 0:
            raise InputError(
                f"{self.name} looks like an image, not a label map: "
                f"it holds {len(labels)} values from {labels[0]} up."
            )
        return labels

    def region(self, label: int | None) -> Region:
        """Where `label` lies, or with `None` any label."""
        if label is None:
            box = union([self.boxes[label] for label in self.labels()])
            return Region(box[1:], np.logical_or.reduce(self.layers[box]))
        if label not in self.boxes:
            raise InputError(f"{self.name} has no label {label}.")
        box = self.boxes[label]
        return Region(box[1:], np.logical_or.reduce(self.layers[box] == label))


def bounding_box(mask: np.ndarray) -> Box:
    """Of a mask with some foreground. For one object, projections are faster than `find_objects`."""
    box: list[slice] = []
    for _ in range(mask.ndim):
        filled = np.flatnonzero(mask.any(axis=tuple(range(1, mask.ndim))))
        box.append(slice(int(filled[0]), int(filled[-1]) + 1))
        mask = np.logical_or.reduce(mask[box[-1]])
    return tuple(box)


def separate_parts(mask: np.ndarray, name: str) -> str | None:
    """A warning, if `mask` has several connected components."""
    parts, count = ndimage.label(mask, structure=np.ones((3, 3, 3)))
    if count == 1:
        return None
    smallest = np.bincount(parts[mask])[1:].min()
    return (
        f"{name} has {count} separate parts, the smallest of {smallest} voxel(s). "
        "Its diameters span them all."
    )


def note_empty_masks(empty: Sequence[Path], total: int) -> None:
    """They are no error in a folder: a segmenter writes a file for each organ that it knows, seen or not."""
    listed = name_a_few(list(map(str, empty)))
    if len(empty) == total:
        raise InputError(f"Every mask is empty: {listed}.")
    if empty:
        logger.warning("Skipping %d empty mask(s): %s.", len(empty), listed)


def union(boxes: list[Box]) -> Box:
    return tuple(
        slice(min(part.start for part in axis), max(part.stop for part in axis))
        for axis in zip(*boxes, strict=True)
    )


class LabelMap(Labels):
    def __init__(self, image: "MetaTensor", name: str) -> None:
        super().__init__(image.as_tensor().numpy(), name)
        self.image = image
        self.label_names: dict[int, str] = image.meta.get("label_names") or {}


class PackedLabelMap:
    """A label map that was read to list its labels, kept small until its cases are preprocessed."""

    def __init__(self, label_map: LabelMap, path: Path) -> None:
        self.path = path
        self._name, self._boxes, self._meta = label_map.name, label_map.boxes, label_map.image.meta
        self._shape, self._dtype = label_map.layers.shape, label_map.layers.dtype
        self._box = union(list(self._boxes.values()))
        self._voxels = zlib.compress(np.ascontiguousarray(label_map.layers[self._box]).data, level=1)

    def unpack(self) -> LabelMap:
        from monai.data import MetaTensor

        layers = np.zeros(self._shape, self._dtype)
        inside = layers[self._box]
        inside[:] = np.frombuffer(zlib.decompress(self._voxels), self._dtype).reshape(inside.shape)
        label_map = LabelMap(MetaTensor(layers, meta=dict(self._meta)), self._name)
        label_map.boxes = self._boxes
        return label_map
