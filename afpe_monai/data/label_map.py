"""A label map that keeps its image's geometry."""

import zlib
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor

from afpe_monai.data.masks import Labels, union


class LabelMap(Labels):
    def __init__(self, image: MetaTensor, name: str) -> None:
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
        layers = np.zeros(self._shape, self._dtype)
        marked = layers[self._box]
        marked[:] = np.frombuffer(zlib.decompress(self._voxels), self._dtype).reshape(marked.shape)
        label_map = LabelMap(MetaTensor(torch.from_numpy(layers), meta=dict(self._meta)), self._name)
        label_map.boxes = self._boxes
        return label_map
