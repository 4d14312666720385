"""Looking into label maps."""

import logging

import numpy as np
from scipy import ndimage

from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)

MAX_LABELS = 1000


def labels_of(label_map: np.ndarray, name: str) -> list[int]:
    labels = np.unique(label_map[label_map != 0]).tolist()
    if not labels:
        raise InputError(f"{name} is empty: it marks no voxel.")
    if len(labels) > MAX_LABELS or labels[0] < 0:
        raise InputError(
            f"{name} looks like an image, not a label map: it holds {len(labels)} values from {labels[0]} up."
        )
    return [int(label) for label in labels]


def bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    return ndimage.find_objects(mask.view(np.uint8))[0]


def warn_of_separate_parts(mask: np.ndarray, name: str) -> None:
    parts, count = ndimage.label(mask, structure=np.ones((3, 3, 3)))
    if count > 1:
        smallest = np.bincount(parts.ravel())[1:].min()
        logger.warning(
            "%s has %d separate parts, the smallest of %d voxel(s). Its diameters span them all.",
            name,
            count,
            smallest,
        )
