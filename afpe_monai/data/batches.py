"""Stacking samples of any size and spacing into one batch of plain tensors."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict, cast

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from afpe_monai.errors import InputError
from afpe_monai.networks.base import GEOMETRY


class Batch(TypedDict, total=False):
    """Samples, stacked along a first axis. It is a plain dictionary, so users' callables can change it.

    Attributes:
        image: `(samples, channels, *axes)`, padded with 0; or points, `(samples, channels, count)`.
        label: Targets `(samples, outputs)`, or class indices on the grid of `image`.
        spacing: `(samples, axes)`, in mm or seconds.
        origin: Where each sample's first voxel lies along each axis.
        size: The voxels of each sample without padding. Absent if none is padded.
        source_spacing: The spacing before any resizing, NaN where a file states none.
        id: Each sample's case. A case may have several samples, such as a video's clips.
        group: Each sample's patient.
        source: For a segmentation, the fields of each sample's `Source`.
        cells: For a batch of one case that is being predicted, that case's row of its manifest.
        covariates: `(samples, covariates)`: numbers and indices of categories, NaN where missing.
        covariate_cells: The same as the text that was given.
        slots: With series, `image` and its geometry have a row for each series of each sample. This is that
            row's index, `(samples, series)`, or -1 for a series that is missing.
        placement: For each of those rows, the 3 × 4 matrix from mm along its own axes to the patient's.
        frames: `(samples, series)`. Series that share a frame of reference have one number.
    """

    image: Tensor
    label: Tensor
    spacing: Tensor
    origin: Tensor
    size: Tensor
    source_spacing: Tensor
    id: list[str]
    group: list[str | None]
    source: list[dict[str, Any]]
    cells: list[Mapping[str, str]]
    covariates: Tensor
    covariate_cells: list[list[str]]
    slots: Tensor
    placement: Tensor
    frames: Tensor


def collate(items: Sequence[Any]) -> Batch:
    """Stack samples, of which a case may have several.

    A `MetaTensor` image gives "spacing" and "origin" from its affine, as tensors that survive tracing and
    export. A plain tensor is a point set.
    """
    samples, scans = _samples_of(items), scans_of(items)
    images = [scan["image"] for scan in scans]
    batch = _stack_images(images) if isinstance(images[0], MetaTensor) else _stack_points(images)
    names: Any = {key: [sample.get(key) for sample in samples] for key in ("id", "group")}
    batch.update(names)
    if "size" in scans[0]:  # Features state that of the image that they stand for.
        batch["size"] = torch.tensor([scan["size"] for scan in scans])
    if "scans" in samples[0]:
        batch |= _stack_series(samples, batch["spacing"], batch["origin"])
    if "covariates" in samples[0]:
        batch["covariates"] = torch.stack([sample["covariates"] for sample in samples])
        batch["covariate_cells"] = [sample["covariate_cells"] for sample in samples]
    if "label" in samples[0]:
        batch["label"] = _stack_labels([_plain(sample["label"]) for sample in samples])
    if "source" in samples[0]:
        batch["source"] = [sample["source"] for sample in samples]
    return batch


def scans_of(items: Sequence[Any]) -> list[dict[str, Any]]:
    """What holds an "image": each sample, or each of its series."""
    return [scan for sample in _samples_of(items) for scan in sample.get("scans", [sample]) if scan]


def _samples_of(items: Sequence[Any]) -> list[dict[str, Any]]:
    return [sample for item in items for sample in (item if isinstance(item, list) else [item])]


def _stack_series(samples: Sequence[dict[str, Any]], spacing: Tensor, origin: Tensor) -> Batch:
    present = torch.tensor([[scan is not None for scan in sample["scans"]] for sample in samples])
    batch: Batch = {"slots": torch.where(present, present.flatten().cumsum(0).view_as(present) - 1, -1)}
    if "frames" in samples[0]:
        affines = torch.from_numpy(np.array([each for sample in samples for each in sample["affines"]]))
        directions = affines[:, :3, :3] / spacing.unsqueeze(1)
        centres = affines[:, :3, 3:] - directions @ origin.double().unsqueeze(2)
        batch["placement"] = torch.cat([directions, centres], dim=2).float()
        batch["frames"] = torch.tensor([sample["frames"] for sample in samples])
    return batch


def decollate(batch: Batch) -> Iterator[dict[str, Any]]:
    """The images of a batch, without padding and with their geometry in their affines."""
    has_labels = "label" in batch and "slots" not in batch
    for row, image in enumerate(batch["image"]):
        if "size" in batch:
            image = image[(slice(None), *map(slice, batch["size"][row].tolist()))]
        if "spacing" in batch:
            affine, axes = torch.eye(4, dtype=torch.float64), range(image.dim() - 1)
            affine[axes, axes] = batch["spacing"][row].cpu().double()
            affine[axes, -1] = batch["origin"][row].cpu().double()
            image = MetaTensor(image, affine=affine)
        yield {"image": image} | ({"label": batch["label"][row]} if has_labels else {})


def to_device(batch: Batch, device: torch.device | str) -> Batch:
    """`batch` with its tensors on `device`. Only CUDA, whose stream keeps the order, is not waited for."""
    queued = torch.device(device).type == "cuda"
    tensors = {
        key: value.to(device, non_blocking=queued)
        for key, value in batch.items()
        if isinstance(value, Tensor)
    }
    return cast(Batch, {**batch, **tensors})


def geometry_of(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    """The keyword arguments that the network takes beside the image."""
    return {key: batch[key] for key in GEOMETRY if key in batch}


def _plain(tensor: Tensor) -> Tensor:
    return tensor.as_tensor() if isinstance(tensor, MetaTensor) else tensor


def _stack_labels(labels: Sequence[Tensor]) -> Tensor:
    if len({label.shape for label in labels}) > 1:
        raise InputError(
            "The label maps of one batch differ in size, since this recipe does not crop them. "
            "Train segment_afpe, with this bundle as --finetune_from."
        )
    return torch.stack(list(labels))


def _stack_images(images: Sequence[MetaTensor]) -> Batch:
    pixels = [image.as_tensor() for image in images]
    axes = pixels[0].dim() - 1
    affines = torch.stack([image.affine for image in images])
    steps, first_voxel = affines[:, :-1, :axes], affines[:, :-1, -1:]
    spacing = steps.norm(dim=1)
    batch: Batch = {
        "spacing": spacing.float(),
        "origin": ((steps * first_voxel).sum(dim=1) / spacing).float(),
    }
    # An array's spacing is nominal, as MedMNIST's is.
    stated = [bool(image.meta.get("has_spacing")) and not image.meta.get("in_memory") for image in images]
    if any(stated):
        rows = zip(images, steps, stated, strict=True)
        batch["source_spacing"] = (spacing / torch.stack([_source_voxels(*row) for row in rows])).float()
    size = torch.tensor([image.shape[1:] for image in pixels])
    if (size == size[0]).all():
        return {**batch, "image": torch.stack(pixels).float()}
    padded = torch.zeros(len(pixels), len(pixels[0]), *size.amax(dim=0).tolist())
    for target, image in zip(padded, pixels, strict=True):
        target[tuple(map(slice, image.shape))] = image
    return {**batch, "image": padded, "size": size}


def _source_voxels(image: MetaTensor, steps: Tensor, is_stated: bool) -> Tensor:
    """How many of the file's voxels one voxel spans along each axis."""
    if not is_stated or "original_affine" not in image.meta:
        return torch.full_like(steps[0], torch.nan)
    original = torch.as_tensor(image.meta["original_affine"], dtype=steps.dtype)
    return torch.linalg.solve(original[: len(steps), : len(steps)], steps).norm(dim=0)


def _stack_points(shapes: Sequence[Tensor]) -> Batch:
    """Pad by repeating points, which a maximum over points does not notice."""
    slots = torch.arange(max(points.shape[1] for points in shapes))
    return {"image": torch.stack([points[:, slots % points.shape[1]] for points in shapes])}
