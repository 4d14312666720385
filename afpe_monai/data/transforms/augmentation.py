"""Augmentation of a whole batch on the training device.

On small inputs MONAI's per-sample transforms would take longer than the training step. These draw from
torch's global generator, with other parameters for each image.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from monai.transforms import (
    Compose,
    InvertibleTransform,
    MapTransform,
    Randomizable,
    RandomizableTrait,
    Transform,
)
from torch import Tensor
from torch.nn import functional

from afpe_monai.data.batches import Batch, collate, decollate, to_device
from afpe_monai.errors import InputError
from afpe_monai.tasks.segmentation import UNLABELLED


def augment(batch: Batch, transform: Callable) -> Batch:
    """Apply one transform of `train#augmentation`. MONAI's take one case at a time, and ours the batch."""
    parts = list(_parts_of(transform))
    if not any(isinstance(part, MapTransform) for part in parts):
        return transform(batch)
    if any(isinstance(part, BatchAugmentation | RandBatchSliceStepd | RandBatchWarpd) for part in parts):
        raise InputError(
            "A Compose in train#augmentation holds MONAI's transforms and ours. List them apart."
        )
    if "placement" in batch and any(isinstance(part, InvertibleTransform) for part in parts):
        raise InputError("MONAI's spatial transforms would move a case's series apart. Use RandBatchAffined.")
    if isinstance(transform, Randomizable):
        transform.set_random_state(int(torch.randint(2**31, ())))  # so that a resumed run repeats it
    augmented = collate([transform(sample) for sample in decollate(batch)])
    del augmented["id"], augmented["group"]  # They are unknown to `decollate`.
    kept = {key: value for key, value in batch.items() if key != "size"}
    return to_device(cast(Batch, kept | augmented), batch["image"].device)


def _parts_of(transform: Callable) -> Iterator[Callable]:
    if isinstance(transform, Compose):
        for part in transform.transforms:
            yield from _parts_of(part)
    else:
        yield transform


class BatchAugmentation(Transform, RandomizableTrait):
    """Applies `augment` to a batch's images, and keeps the padding of unequal ones out of it."""

    def __call__(self, data: Batch) -> Batch:
        if "size" not in data:
            return {**data, **self.change(data)}
        batch: dict[str, Any] = dict(data)
        geometry = [key for key in ("spacing", "origin", "placement") if key in batch]
        batch |= {key: batch[key].clone() for key in ("image", *geometry)}
        for row, size in enumerate(data["size"].tolist()):
            views: dict[str, Tensor] = {key: batch[key][row : row + 1] for key in geometry}
            views["image"] = batch["image"][(slice(row, row + 1), slice(None), *map(slice, size))]
            for key, value in cast(dict, self.change(cast(Batch, views))).items():
                views[key][:] = value
        return cast(Batch, batch)

    def change(self, data: Batch) -> Batch:
        """The new images of a batch without padding, and their geometry if that changes."""
        return {"image": self.augment(data["image"])}

    def augment(self, images: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass
class RandBatchAffined(BatchAugmentation):
    """Rotate, zoom, shift, mirror and cut images in one resampling. The spacing follows.

    So does a series' place in the patient, which keeps a case's series aligned.

    Args:
        degrees: Greatest rotation, true in mm, in the plane of the first two spatial axes.
        zoom: Greatest relative change of each axis's length.
        shift: Greatest shift, as a part of each axis's length.
        flip: The chance of mirroring the second spatial axis, which is a radiograph's left and right.
        partial: The chance of keeping only 30% to 100% of the last axis, as when a scan ends in an organ.
        video: The first axis is time, and all frames move alike.
    """

    degrees: float = 0.0
    zoom: float = 0.0
    shift: float = 0.0
    flip: float = 0.0
    partial: float = 0.0
    video: bool = False

    def change(self, data: Batch) -> Batch:
        images, first = data["image"], int(self.video)
        if _has_label_maps(data):
            raise InputError("RandBatchAffined would leave the label maps behind. Use RandBatchWarpd.")
        counts = torch.tensor(images.shape[2:], device=images.device)
        spacing = data["spacing"] if "spacing" in data else torch.ones_like(counts).expand(len(images), -1)
        rotation, lengths, offset = self._draw(images, len(counts) - first)
        # The grid runs from −1 to 1 on each axis, so a rotation in mm is a shear there.
        extent = (spacing * counts)[:, first:]
        linear = rotation * (extent.unsqueeze(1) / extent.unsqueeze(2)) * lengths.unsqueeze(1)
        changed: Batch = {"image": self._resample(images, linear, offset)}
        if "spacing" in data:
            changed["spacing"] = spacing * functional.pad(lengths.abs(), [first, 0], value=1)
        if "spacing" in data and "origin" in data:
            changed["origin"] = data["origin"] + (spacing - changed["spacing"]) * (counts - 1) / 2
        if "placement" in data:
            turn, middle = rotation * lengths.sign().unsqueeze(1), data["origin"] + spacing * (counts - 1) / 2
            moved = (middle + offset * extent / 2).unsqueeze(2) - turn @ middle.unsqueeze(2)
            changed["placement"] = data["placement"][..., :3] @ torch.cat([turn, moved], dim=2)
            changed["placement"][..., 3] += data["placement"][..., 3]
        return changed

    def augment(self, images: Tensor) -> Tensor:
        return self.change({"image": images})["image"]

    def _resample(self, images: Tensor, linear: Tensor, offset: Tensor) -> Tensor:
        if self.video or images.dim() == 4:
            return _warp_planes(images, linear, offset)
        # Slices rotate only within their plane, so depth is resampled apart. 3D `grid_sample` is far slower.
        slices = _resample_depth(images, linear[:, 2, 2], offset[:, 2])
        return _warp_planes(slices, linear[:, :2, :2], offset[:, :2]).movedim(2, -1)

    def _draw(self, images: Tensor, axes: int) -> tuple[Tensor, Tensor, Tensor]:
        lengths = 1 + _uniform(images, self.zoom, axes)
        offset = _uniform(images, 2 * self.shift, axes)
        lengths[:, 1] *= 1 - 2 * _chance(images, self.flip)
        kept = 1 - _chance(images, self.partial) * (0.35 + _uniform(images, 0.35))
        lengths[:, -1] *= kept
        offset[:, -1] += (1 - kept) * _uniform(images, 1).sign()
        rotation = torch.eye(axes, device=images.device).repeat(len(images), 1, 1)
        rotation[:, :2, :2] = _rotations(images, self.degrees)
        return rotation, lengths, offset


@dataclass
class RandBatchWarpd(Transform, RandomizableTrait):
    """Rotate, zoom, shift and mirror slices and their label maps alike, and keep their middle.

    The spacing stays, so structures change their size. What comes from outside is 0, and unlabelled.

    Args:
        size: The rows and columns to keep.
        degrees: Greatest rotation.
        zoom: The least and the greatest magnification.
        aspect: Greatest relative change of the ratio of the two sides.
        shift: Greatest shift, as a part of `size`.
        flip: The chance of mirroring the second axis.
        outside_is_background: For images that are black beyond their edge, as ultrasound is.
    """

    size: Sequence[int]
    degrees: float = 0.0
    zoom: Sequence[float] = (1.0, 1.0)
    aspect: float = 0.0
    shift: float = 0.0
    flip: float = 0.0
    outside_is_background: bool = False

    def __call__(self, data: Batch) -> Batch:
        linear, offset = self._draw(data["image"])

        def warp(images: Tensor, mode: str) -> Tensor:
            planes = _warp_planes(images.movedim((2, 3), (-2, -1)), linear, offset, self.size, mode, "zeros")
            return planes.movedim((-2, -1), (2, 3))

        outside = 0 if self.outside_is_background else UNLABELLED
        labels = warp(data["label"].float() - outside, "nearest") + outside
        return {**data, "image": warp(data["image"], "bilinear"), "label": labels.to(torch.uint8)}

    def _draw(self, images: Tensor) -> tuple[Tensor, Tensor]:
        least, greatest = map(math.log, self.zoom)
        zoom = (least + greatest) / 2 + _uniform(images, (greatest - least) / 2, 1)
        lengths = (_uniform(images, math.log1p(self.aspect) / 2, 2) - zoom).exp()
        lengths[:, 1] *= 1 - 2 * _chance(images, self.flip)
        new, old = (images.new_tensor(size[:2]) for size in (self.size, images.shape[2:]))
        linear = _rotations(images, self.degrees) * (lengths * new).unsqueeze(1) / old.unsqueeze(1)
        return linear, _uniform(images, 2 * self.shift, 2) * new / old


@dataclass
class RandBatchAdjustContrastd(BatchAugmentation):
    """Make images of 0 to 1 look like another scanner's. Each change has the chance `prob`.

    Args:
        gamma: The greatest exponent. The least is its inverse.
        black: Greatest part of the range that turns black.
        gain: Greatest logarithm of a gain that varies smoothly within the slice.
        speckle: Greatest deviation of noise that multiplies.
        noise: Greatest deviation of noise that adds.
    """

    prob: float
    gamma: float = 1.0
    black: float = 0.0
    gain: float = 0.0
    speckle: float = 0.0
    noise: float = 0.0

    def augment(self, images: Tensor) -> Tensor:
        def amount(greatest: float) -> Tensor:
            return _per_image(_uniform(images, greatest) * _chance(images, self.prob), images)

        black, plane = amount(self.black).abs(), images.shape[2:4]
        changed = ((images - black) / (1 - black)).clamp_(0, 1).pow_(amount(math.log(self.gamma)).exp())
        field = functional.interpolate(_uniform(images, 1, 1, 3, 3), plane, mode="bicubic")
        changed *= (field.view(*field.shape, *[1] * (images.dim() - 4)) * amount(self.gain)).exp()
        grain = torch.randn_like(images)
        return changed.addcmul_(
            grain, changed * amount(self.speckle).abs() + amount(self.noise).abs()
        ).clamp_(0, 1)


@dataclass
class RandBatchIntensityd(BatchAugmentation):
    """Change contrast and brightness, and add noise, each with the chance `prob`.

    Args:
        contrast: Greatest relative change of the distance from the middle of `limits`, or from zero.
        brightness: Greatest shift.
        noise: Greatest standard deviation of the noise.
        limits: Clip to this range, as another CT window would.
    """

    prob: float
    contrast: float = 0.0
    brightness: float = 0.0
    noise: float = 0.0
    limits: Sequence[float] | None = None

    def augment(self, images: Tensor) -> Tensor:
        def amount(greatest: float) -> Tensor:
            return _per_image(_uniform(images, greatest) * _chance(images, self.prob), images)

        middle = sum(self.limits) / 2 if self.limits else 0
        changed = (images - middle) * (1 + amount(self.contrast)) + (middle + amount(self.brightness))
        changed.addcmul_(torch.randn_like(images), amount(self.noise))
        if self.limits is None:
            return changed
        # What the window had cut off stays cut off: air does not turn grey.
        return torch.where(images <= self.limits[0], images, changed.clamp_(*self.limits))


@dataclass
class RandBatchBlurd(BatchAugmentation):
    """With the chance `prob`, mix each voxel with its neighbours, by a random amount along each axis."""

    prob: float

    def augment(self, images: Tensor) -> Tensor:
        # Drawn on the CPU, since the number of images must be known there.
        rows = (torch.rand(len(images)) < self.prob).nonzero()[:, 0].to(images.device)
        blurred = images[rows]
        for axis in range(2, images.dim()):
            index = torch.arange(images.shape[axis], device=images.device)
            before, after = (
                blurred.index_select(axis, (index + way).clamp(0, len(index) - 1)) for way in (-1, 1)
            )
            blurred = blurred.lerp((before + after) / 2, _per_image(_uniform(blurred, 2 / 3).abs(), blurred))
        return images.index_put((rows,), blurred)


@dataclass
class RandBatchSliceStepd(Transform, RandomizableTrait):
    """Keep every n-th slice of the last axis, for a random n up to `max_step`, and update the geometry."""

    max_step: int

    def __call__(self, data: Batch) -> Batch:
        fewest = int(data["size"][:, -1].min()) if "size" in data else data["image"].shape[-1]
        step = int(torch.randint(1, min(self.max_step, max(fewest // 2, 1)) + 1, ()))
        first = int(torch.randint(step, ()))
        batch: Batch = {**data, "image": data["image"][..., first::step]}
        if _has_label_maps(data):
            batch["label"] = data["label"][..., first::step]
        batch["origin"], batch["spacing"] = data["origin"].clone(), data["spacing"].clone()
        batch["origin"][:, -1] += first * data["spacing"][:, -1]
        batch["spacing"][:, -1] *= step
        if "size" in data:
            batch["size"] = data["size"].clone()
            batch["size"][:, -1] = (data["size"][:, -1] - first + step - 1) // step
        return batch


def _has_label_maps(batch: Batch) -> bool:
    return "label" in batch and batch["label"].dim() == batch["image"].dim()


def _centres(count: int, images: Tensor) -> Tensor:
    """Where the voxels of an axis lie when its two ends are at −1 and 1."""
    return (2 * torch.arange(count, device=images.device) + 1) / count - 1


def _rotations(images: Tensor, degrees: float) -> Tensor:
    angle = _uniform(images, math.radians(degrees))
    return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)


def _warp_planes(
    images: Tensor,
    linear: Tensor,
    offset: Tensor,
    size: Sequence[int] = (),
    mode: str = "bilinear",
    padding: str = "border",
) -> Tensor:
    """Sample the last two axes of each image at `linear @ position + offset`, on a grid of `size`."""
    rows, columns = (_centres(count, images) for count in size[:2] or images.shape[-2:])
    linear, offset = linear.flip(1)[..., None, None], offset.flip(1)[..., None, None]  # columns go first
    grid = (linear[:, :, 0] * rows[:, None] + offset + linear[:, :, 1] * columns).movedim(1, -1)
    warped = functional.grid_sample(images.flatten(1, -3), grid, mode, padding, align_corners=False)
    return warped.view(*images.shape[:-2], len(rows), len(columns))


def _resample_depth(volumes: Tensor, zoom: Tensor, offset: Tensor) -> Tensor:
    """Read each volume's last axis at `zoom * position + offset`, and move that axis before the other two."""
    depth = volumes.shape[-1]
    positions = ((zoom[:, None] * _centres(depth, volumes) + offset[:, None] + 1) * depth - 1) / 2
    distances = positions.clamp(0, depth - 1)[..., None] - torch.arange(depth, device=volumes.device)
    return torch.einsum("bcxyz,bsz->bcsxy", volumes, (1 - distances.abs()).clamp(min=0))


def _uniform(images: Tensor, greatest: float, *shape: int) -> Tensor:
    return greatest * (2 * torch.rand(len(images), *shape, device=images.device) - 1)


def _chance(images: Tensor, probability: float) -> Tensor:
    return (torch.rand(len(images), device=images.device) < probability).float()


def _per_image(values: Tensor, images: Tensor) -> Tensor:
    return values.view(len(images), *[1] * (images.dim() - 1))
