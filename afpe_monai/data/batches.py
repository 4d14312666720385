"""Stacking samples of any size and spacing into one batch of plain tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from monai.data import MetaTensor
from torch import Tensor

Batch = dict[str, Any]
GEOMETRY = ("spacing", "size", "origin")


def collate(items: Sequence[Any]) -> Batch:
    """Stack samples, of which a case may have several.

    A `MetaTensor` image gives "spacing" and "origin" from its affine, as tensors that survive tracing and
    export; where sizes differ, images are padded and "size" is added. A plain tensor is a point set.
    """
    samples = [sample for item in items for sample in (item if isinstance(item, list) else [item])]
    images = [sample["image"] for sample in samples]
    batch: Batch = {key: [sample.get(key) for sample in samples] for key in ("id", "group")}
    batch.update(_stack_images(images) if isinstance(images[0], MetaTensor) else _stack_points(images))
    if "label" in samples[0]:
        batch["label"] = torch.stack([sample["label"] for sample in samples])
    return batch


def geometry_of(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    """The keyword arguments that the network takes beside the image."""
    return {key: batch[key] for key in GEOMETRY if key in batch}


def _stack_images(images: Sequence[MetaTensor]) -> dict[str, Tensor]:
    pixels = [image.as_tensor() for image in images]
    axes = pixels[0].dim() - 1
    affines = torch.stack([image.affine for image in images])
    steps, first_voxel = affines[:, :-1, :axes], affines[:, :-1, -1:]
    spacing = steps.norm(dim=1)
    batch = {"spacing": spacing.float(), "origin": ((steps * first_voxel).sum(dim=1) / spacing).float()}
    size = torch.tensor([image.shape[1:] for image in pixels])
    if (size == size[0]).all():
        return {**batch, "image": torch.stack(pixels).float()}
    padded = torch.zeros(len(pixels), len(pixels[0]), *size.amax(dim=0).tolist())
    for target, image in zip(padded, pixels, strict=True):
        target[tuple(map(slice, image.shape))] = image
    return {**batch, "image": padded, "size": size}


def _stack_points(shapes: Sequence[Tensor]) -> dict[str, Tensor]:
    """Pad by repeating points, which a maximum over points does not notice."""
    slots = torch.arange(max(points.shape[1] for points in shapes))
    return {"image": torch.stack([points[:, slots % points.shape[1]] for points in shapes])}
