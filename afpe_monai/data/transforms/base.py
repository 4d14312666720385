"""What the transforms share."""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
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


class ImageTransform(Transform):
    """Replaces a sample's "image" with `apply(image, sample)`."""

    def __call__(self, data: Sample) -> Any:
        return {**data, "image": self.apply(data["image"], data)}

    def apply(self, image: MetaTensor, sample: Sample) -> Tensor:
        raise NotImplementedError


def name_of(sample: Sample) -> str:
    return str(sample.get("id", "The input"))


def warn(sample: Sample, message: str) -> None:
    """Log a warning, and note it in the sample so that the cache can repeat it."""
    logger.warning("%s", message)
    sample.get("warnings", []).append(message)


def once(sample: Sample, key: Hashable, compute: Callable[[], Result], of: object = None) -> Result:
    """`compute()`, or what it gave or raised for an earlier case of this scan with the very same `of`."""
    opened = sample.get("opened", {})
    if key not in opened or opened[key][0] is not of:
        try:
            opened[key] = of, compute()
        except InputError as error:
            opened[key] = of, InputError(str(error))
            raise
    if isinstance(result := opened[key][1], InputError):
        raise InputError(str(result))
    return result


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
    affine, pixels = image.affine.numpy().copy(), image.as_tensor()
    middle = (np.array(pixels.shape[1:]) - 1) / 2
    affine[:-1, -1] = -affine[:-1, : len(middle)] @ middle
    return with_pixels(image, pixels, affine=torch.from_numpy(affine))
