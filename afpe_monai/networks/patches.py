"""Cutting images into patches."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from afpe_monai.errors import InputError

# Attention's time grows with the square: at this count, it is 4,096 times that of the paper's largest input.
MAX_TOKENS = 2**18


def per_axis(name: str, value: Sequence[int] | int, axes: int) -> list[int]:
    """The setting `name` as one count for each axis."""
    values = list(value) if isinstance(value, Sequence) else [value] * axes
    if len(values) != axes or not all(isinstance(item, int) and item > 0 for item in values):
        raise InputError(f"{name} must be one positive whole number, or {axes} of them; got {value!r}.")
    return values


def patch_grid(size: list[int], patch_size: list[int]) -> list[int]:
    """How many patches cover each axis."""
    return [(size[axis] + patch - 1) // patch for axis, patch in enumerate(patch_size)]


@torch.jit.unused
def check_token_count(size: list[int], patch_size: list[int]) -> None:
    if torch.compiler.is_compiling():  # the comparison would tie the graph to some sizes
        return
    if (tokens := math.prod(patch_grid(size, patch_size))) > MAX_TOKENS:
        raise InputError(
            f"An image of {size} in patches of {patch_size} makes {tokens:,} tokens, over the limit of "
            f"{MAX_TOKENS:,}. Shrink the image, or use larger patches."
        )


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


def random_subset(
    patches: Tensor, indices: Tensor, valid: Tensor | None, count: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Keep `count` random patches of each image, taking padding only when the image runs out."""
    priority = torch.rand(patches.shape[:2], device=patches.device)
    chosen = (priority if valid is None else priority + valid).topk(count, dim=1, sorted=False).indices
    images = torch.arange(patches.shape[0], device=patches.device).unsqueeze(1)
    return patches[images, chosen], indices[0][chosen], None if valid is None else valid[images, chosen]
