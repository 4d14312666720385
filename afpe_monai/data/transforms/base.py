"""What the transforms share."""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Transform
from torch import Tensor

from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)

Sample = Mapping[str, Any]
Result = TypeVar("Result")


class UnfitInput(InputError):
    """A readable scan that is unlike what the model takes. The message is the reason, with no path."""


class ImageTransform(Transform):
    """Replaces a sample's "image" with `apply(image, sample)`."""

    def __call__(self, data: Sample) -> Any:
        return {**data, "image": self.apply(data["image"], data)}

    def apply(self, image: MetaTensor, sample: Sample) -> Tensor:
        raise NotImplementedError


def name_of(sample: Sample) -> str:
    return str(sample.get("id", "The input"))


def scan_name_of(sample: Sample) -> str:
    """A name for what all the labels of a scan share."""
    is_part = sample.get("mask") is not None or sample.get("mask_label") is not None
    return str(sample["path"]) if is_part and sample.get("path") else name_of(sample)


def warn(sample: Sample, message: str) -> None:
    """Log a warning, and note it in the sample so that the cache can repeat it."""
    logger.warning("%s", message)
    sample.get("warnings", []).append(message)


def once(sample: Sample, key: Hashable, compute: Callable[[], Result], of: object = None) -> Result:
    """`compute()`, or what it gave or raised for an earlier case of this scan with the same `of`."""
    opened = sample.get("opened", {})
    if key not in opened or not _is_same(opened[key][0], of):
        try:
            opened[key] = of, compute()
        except InputError as error:
            opened[key] = of, type(error)(str(error))
            raise
    if isinstance(result := opened[key][1], InputError):
        raise type(result)(str(result))
    return result


def _is_same(first: object, second: object) -> bool:
    return first is second or (isinstance(first, Path) and first == second)


def source_indices(image: MetaTensor) -> np.ndarray:
    """The 4 × 4 matrix that takes a voxel's index to its index in the array that the file stores.

    That array has the shape `meta["spatial_shape"]`. A 2D image's third index is 0.
    """
    return np.linalg.inv(np.asarray(image.meta["original_affine"])) @ image.affine.numpy()


def with_pixels(image: MetaTensor, pixels: Tensor, **meta: Any) -> MetaTensor:
    """`pixels` with the metadata of `image`. The constructor's deep copies cost more than most transforms."""
    result = pixels.as_subclass(MetaTensor).copy_meta_from(image, copy_attr=False)
    result.meta, result.applied_operations = {**image.meta, **meta}, []
    result.clear_pending_operations()
    return result


def regridded(image: MetaTensor, pixels: Tensor, start: Sequence[float], step: Sequence[float]) -> MetaTensor:
    """`pixels` with the geometry of voxels that lie at `start + index * step` in the grid of `image`."""
    affine = image.affine.numpy()
    change = np.eye(len(affine))
    for axis in range(len(start)):
        change[axis, axis], change[axis, -1] = step[axis], start[axis]
    return with_pixels(image, pixels, affine=torch.from_numpy(affine @ change))


def take(image: MetaTensor, region: Sequence[slice]) -> MetaTensor:
    """`image[:, *region]`, with an affine that follows. Indexing a `MetaTensor` would leave it stale."""
    pixels = image.as_tensor()[(slice(None), *region)]
    return regridded(image, pixels, [part.start or 0 for part in region], [part.step or 1 for part in region])


def centred(image: MetaTensor) -> MetaTensor:
    """Move the origin to the middle of the image: where a scanner put its zero says nothing about anatomy."""
    middle = (np.array(image.as_tensor().shape[1:]) - 1) / 2
    return with_first_voxel_at(image, -image.affine.numpy()[:-1, : len(middle)] @ middle)


def with_first_voxel_at(image: MetaTensor, position: np.ndarray) -> MetaTensor:
    """Move the world's origin, for the stored array too, so that `source_indices` stays true."""
    affine, meta = image.affine.numpy().copy(), {}
    if "original_affine" in image.meta:
        original = torch.as_tensor(image.meta["original_affine"]).numpy().copy()
        original[:-1, -1] += position - affine[:-1, -1]
        meta["original_affine"] = torch.from_numpy(original)
    affine[:-1, -1] = position
    return with_pixels(image, image.as_tensor(), affine=torch.from_numpy(affine), **meta)
