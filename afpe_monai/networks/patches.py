"""Cutting images into patches."""

import torch
from torch import Tensor
from torch.nn import functional


def patch_grid(size: list[int], patch_size: list[int]) -> list[int]:
    """How many patches cover each axis."""
    return [(size[axis] + patch - 1) // patch for axis, patch in enumerate(patch_size)]


def pad_to_patches(image: Tensor, patch_size: list[int]) -> Tensor:
    """Add zeros at the far end of each axis until the patch divides it."""
    padding: list[int] = []
    for axis, count in enumerate(patch_grid(list(image.shape[2:]), patch_size)):
        padding.insert(0, count * patch_size[axis] - image.shape[axis + 2])
        padding.insert(0, 0)
    return functional.pad(image, padding)


def to_patches(image: Tensor, patch_size: list[int]) -> Tensor:
    """`(batch, channels, *size)` to `(batch, patches, values)`, with channels running fastest."""
    axes = len(patch_size)
    shape = [image.shape[0], image.shape[1]]
    for axis, count in enumerate(patch_grid(list(image.shape[2:]), patch_size)):
        shape += [count, patch_size[axis]]
    order = [0] + [2 + 2 * axis for axis in range(axes)] + [3 + 2 * axis for axis in range(axes)] + [1]
    return pad_to_patches(image, patch_size).reshape(shape).permute(order).flatten(axes + 1).flatten(1, axes)


def zero_beyond(image: Tensor, size: Tensor) -> Tensor:
    """Clear what lies past each image's own `size` `(batch, axes)`, whatever the batch was padded with."""
    axes = image.dim() - 2
    for axis in range(axes):
        outside = torch.arange(image.shape[axis + 2], device=image.device) >= size[:, axis : axis + 1]
        shape = [image.shape[0], 1] + [-1 if other == axis else 1 for other in range(axes)]
        image = image.masked_fill(outside.reshape(shape), 0.0)
    return image
