"""Augmentation of a whole batch on the training device.

On small inputs MONAI's per-sample transforms would take longer than the training step. These draw from
torch's global generator, with other parameters for each image.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from monai.transforms import Compose, MapTransform, Randomizable, RandomizableTrait, Transform
from torch import Tensor
from torch.nn import functional

from afpe_monai.data.batches import Batch, collate, decollate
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
    if isinstance(transform, Randomizable):
        transform.set_random_state(int(torch.randint(2**31, ())))  # so that a resumed run repeats it
    augmented = collate([transform(sample) for sample in decollate(batch)])
    return {
        key: value.to(batch["image"].device) for key, value in augmented.items() if isinstance(value, Tensor)
    }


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
        keys: list[str] = [key for key in ("image", "spacing", "origin") if key in data]
        batch: Batch = data | {key: data[key].clone() for key in keys}
        for row, size in enumerate(data["size"].tolist()):
            regions: dict[str, Any] = dict.fromkeys(keys, slice(row, row + 1))
            regions["image"] = (regions["image"], slice(None), *map(slice, size))
            for key, value in self.change({key: data[key][regions[key]] for key in keys}).items():
                batch[key][regions[key]] = value
        return batch

    def change(self, data: Batch) -> Batch:
        """The new images of a batch without padding, and their geometry if that changes."""
        return {"image": self.augment(data["image"])}

    def augment(self, images: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass
class RandBatchAffined(BatchAugmentation):
    """Turn, zoom, shift, mirror and cut images in one resampling. Turns are in mm, and the spacing follows.

    Args:
        degrees: Greatest turn, in the plane of the first two spatial axes.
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
        turn, lengths, offset = self._draw(images, len(counts) - first)
        # The grid runs from −1 to 1 on each axis, so a turn in mm is a shear there.
        extent = (spacing * counts)[:, first:]
        linear = turn * (extent.unsqueeze(1) / extent.unsqueeze(2)) * lengths.unsqueeze(1)
        changed = {"image": self._resample(images, linear, offset)}
        if "spacing" in data:
            changed["spacing"] = spacing * functional.pad(lengths.abs(), [first, 0], value=1)
        if "spacing" in data and "origin" in data:
            changed["origin"] = data["origin"] + (spacing - changed["spacing"]) * (counts - 1) / 2
        return changed

    def augment(self, images: Tensor) -> Tensor:
        return self.change({"image": images})["image"]

    def _resample(self, images: Tensor, linear: Tensor, offset: Tensor) -> Tensor:
        if self.video or images.dim() == 4:
            return _warp_planes(images, linear, offset)
        # Slices turn only within their plane, so depth is resampled apart. 3D `grid_sample` is far slower.
        slices = _resample_depth(images, linear[:, 2, 2], offset[:, 2])
        return _warp_planes(slices, linear[:, :2, :2], offset[:, :2]).movedim(2, -1)

    def _draw(self, images: Tensor, axes: int) -> tuple[Tensor, Tensor, Tensor]:
        lengths = 1 + _uniform(images, self.zoom, axes)
        offset = _uniform(images, 2 * self.shift, axes)
        lengths[:, 1] *= 1 - 2 * _chance(images, self.flip)
        kept = 1 - _chance(images, self.partial) * (0.35 + _uniform(images, 0.35))
        lengths[:, -1] *= kept
        offset[:, -1] += (1 - kept) * _uniform(images, 1).sign()
        angle = _uniform(images, math.radians(self.degrees))
        turn = torch.eye(axes, device=images.device).repeat(len(images), 1, 1)
        turn[:, :2, :2] = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
        return turn, lengths, offset


@dataclass
class RandBatchWarpd(Transform, RandomizableTrait):
    """Turn, zoom, shift and mirror the slices of images and their label maps alike, and keep their middle.

    The spacing stays, so structures change their size. What comes from outside is 0, and unlabelled.

    Args:
        size: The rows and columns to keep.
        degrees: Greatest turn.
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
        images = data["image"]
        grid = self._draw(images)
        outside = 0 if self.outside_is_background else UNLABELLED
        labels = _read_slices(data["label"].float() - outside, grid, "nearest") + outside
        return {**data, "image": _read_slices(images, grid, "bilinear"), "label": labels.to(torch.uint8)}

    def _draw(self, images: Tensor) -> Tensor:
        least, greatest = map(math.log, self.zoom)
        zoom = (least + greatest) / 2 + _uniform(images, (greatest - least) / 2, 1)
        lengths = (_uniform(images, math.log1p(self.aspect) / 2, 2) - zoom).exp()
        lengths[:, 1] *= 1 - 2 * _chance(images, self.flip)
        angle = _uniform(images, math.radians(self.degrees))
        turn = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
        new, old = (images.new_tensor(size[:2]) for size in (self.size, images.shape[2:]))
        linear = turn * (lengths * new).unsqueeze(1) / old.unsqueeze(1)
        offset = _uniform(images, 2 * self.shift, 2) * new / old
        matrix = torch.cat([linear.flip(1, 2), offset.flip(1).unsqueeze(-1)], dim=-1)  # columns go first
        return functional.affine_grid(matrix, [len(images), 1, *self.size[:2]], align_corners=False)


@dataclass
class RandBatchToned(BatchAugmentation):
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
        chosen = (torch.rand(len(images)) < self.prob).nonzero()[:, 0].to(images.device)
        blurred = images[chosen]
        for axis in range(2, images.dim()):
            index = torch.arange(images.shape[axis], device=images.device)
            before, after = (
                blurred.index_select(axis, (index + way).clamp(0, len(index) - 1)) for way in (-1, 1)
            )
            blurred = blurred.lerp((before + after) / 2, _per_image(_uniform(blurred, 2 / 3).abs(), blurred))
        return images.index_put((chosen,), blurred)


@dataclass
class RandBatchSliceStepd(Transform, RandomizableTrait):
    """Keep every n-th slice of the last axis, for a random n up to `max_step`, and update the geometry."""

    max_step: int

    def __call__(self, data: Batch) -> Batch:
        fewest = int(data["size"][:, -1].min()) if "size" in data else data["image"].shape[-1]
        step = int(torch.randint(1, min(self.max_step, max(fewest // 2, 1)) + 1, ()))
        first = int(torch.randint(step, ()))
        batch = {**data, "image": data["image"][..., first::step]}
        if _has_label_maps(data):
            batch["label"] = data["label"][..., first::step]
        batch.update({key: data[key].clone() for key in ("spacing", "origin", "size") if key in data})
        batch["origin"][:, -1] += first * data["spacing"][:, -1]
        batch["spacing"][:, -1] *= step
        if "size" in batch:
            batch["size"][:, -1] = (data["size"][:, -1] - first + step - 1) // step
        return batch


def _has_label_maps(batch: Batch) -> bool:
    return "label" in batch and batch["label"].dim() == batch["image"].dim()


def _centres(count: int, images: Tensor) -> Tensor:
    """Where the voxels of an axis lie when its two ends are at −1 and 1."""
    return (2 * torch.arange(count, device=images.device) + 1) / count - 1


def _warp_planes(images: Tensor, linear: Tensor, offset: Tensor) -> Tensor:
    """Read the last two axes of each image at `linear @ position + offset`."""
    rows, columns = (_centres(count, images) for count in images.shape[-2:])
    linear, offset = linear.flip(1)[..., None, None], offset.flip(1)[..., None, None]  # columns go first
    grid = (linear[:, :, 0] * rows[:, None] + offset + linear[:, :, 1] * columns).movedim(1, -1)
    warped = functional.grid_sample(images.flatten(1, -3), grid, padding_mode="border", align_corners=False)
    return warped.view(images.shape)


def _read_slices(images: Tensor, grid: Tensor, mode: str) -> Tensor:
    """Sample the first two spatial axes of every slice at `grid`."""
    planes = images.movedim((2, 3), (-2, -1))
    read = functional.grid_sample(planes.flatten(1, -3), grid, mode, align_corners=False)
    return read.view(*planes.shape[:-2], *grid.shape[1:3]).movedim((-2, -1), (2, 3))


def _resample_depth(volumes: Tensor, zoom: Tensor, offset: Tensor) -> Tensor:
    """Read each volume's last axis at `zoom * position + offset`, and move that axis before the other two."""
    depth = volumes.shape[-1]
    places = ((zoom[:, None] * _centres(depth, volumes) + offset[:, None] + 1) * depth - 1) / 2
    distances = places.clamp(0, depth - 1)[..., None] - torch.arange(depth, device=volumes.device)
    return torch.einsum("bcxyz,bsz->bcsxy", volumes, (1 - distances.abs()).clamp(min=0))


def _uniform(images: Tensor, greatest: float, *shape: int) -> Tensor:
    return greatest * (2 * torch.rand(len(images), *shape, device=images.device) - 1)


def _chance(images: Tensor, probability: float) -> Tensor:
    return (torch.rand(len(images), device=images.device) < probability).float()


def _per_image(values: Tensor, images: Tensor) -> Tensor:
    return values.view(len(images), *[1] * (images.dim() - 1))
