"""What the transforms share."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from monai.data import MetaTensor
from monai.transforms import Transform
from torch import Tensor

Sample = Mapping[str, Any]


class ImageTransform(Transform):
    """Replaces a sample's "image" with `apply(image, sample)`."""

    def __call__(self, data: Sample) -> Any:
        return {**data, "image": self.apply(data["image"], data)}

    def apply(self, image: MetaTensor, sample: Sample) -> Tensor:
        raise NotImplementedError


def name_of(sample: Sample) -> str:
    return str(sample.get("id", "The input"))


def regridded(image: MetaTensor, pixels: Tensor, start: Sequence[float], step: Sequence[float]) -> MetaTensor:
    """`pixels` with the geometry of voxels that lie at `start + index * step` in the grid of `image`."""
    change = torch.eye(len(image.affine), dtype=torch.float64)
    for axis in range(len(start)):
        change[axis, axis], change[axis, -1] = step[axis], start[axis]
    return MetaTensor(pixels, meta={**image.meta, "affine": image.affine @ change})


def take(image: MetaTensor, region: Sequence[slice]) -> MetaTensor:
    """`image[:, *region]`, with an affine that follows. Indexing a `MetaTensor` would leave it stale."""
    pixels = image.as_tensor()[(slice(None), *region)]
    return regridded(image, pixels, [part.start or 0 for part in region], [part.step or 1 for part in region])


def centred(image: MetaTensor) -> MetaTensor:
    """Move the origin to the middle of the image: where a scanner put its zero says nothing about anatomy."""
    affine = image.affine.clone()
    middle = (torch.tensor(image.shape[1:], dtype=affine.dtype) - 1) / 2
    affine[:-1, -1] = -affine[:-1, : len(middle)] @ middle
    return MetaTensor(image.as_tensor(), meta={**image.meta, "affine": affine})
