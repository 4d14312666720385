"""Segments that may overlap, laid into as few label maps as hold them all."""

import math
from collections.abc import Mapping

import numpy as np

from afpe_monai.data.readers.guards import check_volume_size


def lay_out(segments: Mapping[int, np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """(layers, *shape), from each label's flat indices. A label goes to the first layer with room for it."""
    dtype = np.result_type(np.uint8, *map(np.min_scalar_type, segments))
    layers = [np.zeros(math.prod(shape), dtype)]
    for label, voxels in sorted(segments.items()):
        layer = next((layer for layer in layers if not layer[voxels].any()), None)
        if layer is None:
            check_volume_size(shape, len(layers) + 1)
            layers.append(layer := np.zeros_like(layers[0]))
        layer[voxels] = label
    return np.stack(layers).reshape(-1, *shape)
