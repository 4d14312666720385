"""Resizing and cropping images, cutting videos into clips, and resampling masks. The affine follows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import MultiSampleTrait, Randomizable, Transform
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from afpe_monai.data.geometry import Grid, corners, inside, is_crop_or_resampling, same_voxels
from afpe_monai.data.masks import LabelMap, Region, bounding_box
from afpe_monai.data.readers.guards import format_shape
from afpe_monai.data.transforms.base import (
    ImageTransform,
    Sample,
    UnfitInput,
    aligned,
    centred,
    name_of,
    once,
    regridded,
    scan_name_of,
    take,
)
from afpe_monai.data.transforms.loading import open_mask
from afpe_monai.data.transforms.scaling import check_contrast
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)

PLANES_AT_ONCE = 32
MAX_RESAMPLED_FRAMES = 50_000
FEW_VOXELS = 27
LEAST_OVERLAP = 0.5
NEARLY_ALL = 0.95
TIE = 1e-4  # Voxels. Keeps rounding in a header from deciding between two equally near ones.


@dataclass
class Resized(ImageTransform):
    """Resize an image of values in 0–255, make it compact for the cache, and put the origin at its centre.

    Args:
        size: Voxels along all axes or along each; `None` leaves an axis as it is.
        enlarge: Whether an axis that is shorter than that is stretched, for all axes or for each.
    """

    size: int | Sequence[int | None]
    enlarge: bool | Sequence[bool] = True

    def apply(self, image: MetaTensor, sample: Sample) -> MetaTensor:
        old = list(image.shape[1:])
        size, enlarge = _per_axis(self.size, len(old), "size"), _per_axis(self.enlarge, len(old), "enlarge")
        new = [
            wanted if wanted and (stretch or wanted < count) else count
            for count, wanted, stretch in zip(old, size, enlarge, strict=True)
        ]
        pixels = resize_planes(image.as_tensor(), new[-2:])
        if new[0] != pixels.shape[1]:
            pixels = resize_planes(pixels.transpose(1, 2), [new[0], new[2]]).transpose(1, 2)
        step = [before / after for before, after in zip(old, new, strict=True)]
        start = [(width - 1) / 2 for width in step]  # The outer faces stay, so the first centre moves.
        return centred(regridded(image, compact(pixels, image), start, step))


@dataclass
class DropSlicesd(ImageTransform):
    """Keep every `step`-th slice of the last axis, as the paper does to simulate thick slices."""

    step: int

    def apply(self, image: MetaTensor, sample: Sample) -> MetaTensor:
        return _every(image, self.step, 0)


@dataclass
class RandDropSlicesd(ImageTransform, Randomizable):
    """Thin a mask by a random step up to `max_step`, from a random slice, unless that would empty it."""

    max_step: int

    def apply(self, image: MetaTensor, sample: Sample) -> MetaTensor:
        step = self.R.randint(1, self.max_step + 1)
        thinned = _every(image, step, self.R.randint(step))
        return thinned if thinned.as_tensor().numpy().any() else image


@dataclass
class RandCropd(ImageTransform, Randomizable):
    """Cut out up to `size` voxels, along all axes or each. `RandSpatialCropd` takes several times as long."""

    size: int | Sequence[int | None]

    def apply(self, image: MetaTensor, sample: Sample) -> MetaTensor:
        shape, region = image.as_tensor().shape[1:], []
        for count, size in zip(shape, _per_axis(self.size, len(shape), "size"), strict=True):
            start = self.R.randint(max(count - (size or count), 0) + 1)
            region.append(slice(start, start + (size or count)))
        return take(image, region)


def compact(pixels: Tensor, source: Tensor) -> Tensor:
    """Values of 0–255 as bytes, unless their `source` is float16, as after a wide window."""
    if source.dtype == torch.float16:
        return pixels.half()
    return (pixels.round() if pixels.is_floating_point() else pixels).to(torch.uint8)


def _per_axis(value: Any, axes: int, name: str) -> Sequence[Any]:
    values = value if hasattr(value, "__len__") else [value] * axes
    if len(values) != axes:
        raise InputError(
            f"The image has {axes} axes, but {name} is {value}. Give one value, or one for each."
        )
    return values


def _every(image: MetaTensor, step: int, first: int) -> MetaTensor:
    if step == 1:
        return image
    return take(image, [*[slice(None)] * (image.dim() - 2), slice(first, None, step)])


def resize_planes(pixels: Tensor, size: list[int]) -> Tensor:
    """Resize the last two axes, a few planes at a time so that a long video never exists as floats."""
    if list(pixels.shape[-2:]) == size:
        return pixels
    planes = pixels.flatten(0, -3)[:, None]
    resized = torch.empty(len(planes), 1, *size)
    for part, result in zip(planes.split(PLANES_AT_ONCE), resized.split(PLANES_AT_ONCE), strict=True):
        result[:] = functional.interpolate(part.float(), size, mode="bilinear", antialias=True)
    return resized.view(*pixels.shape[:-2], *size)


@dataclass
class ResampleFramesd(ImageTransform):
    """Take the frame nearest to each tick of a steady `rate` per second; by default the video's mean rate."""

    rate: float | None = None

    def apply(self, image: MetaTensor, sample: Sample) -> MetaTensor:
        times, mean_interval = image.meta["timestamps"], float(image.affine[0, 0])
        interval = 1 / self.rate if self.rate else mean_interval
        count = round(times[-1] / interval) + 1
        if count > MAX_RESAMPLED_FRAMES:
            raise InputError(f"{name_of(sample)} lasts {times[-1]:.0f} s, which is too long. Cut it.")
        ticks = np.arange(count) * interval
        nearest = np.searchsorted((times[:-1] + times[1:]) / 2, ticks)
        steady = regridded(image, image.as_tensor()[:, nearest], [0], [interval / mean_interval])
        steady.meta["timestamps"] = ticks
        return steady


@dataclass
class _ClipCutter(Transform):
    """Clips of `frames` frames, `stride` apart. Past the video's end, frames hold the value `fill`."""

    frames: int
    stride: int
    fill: float

    def last_start(self, video: MetaTensor) -> int:
        return video.shape[1] - 1 - (self.frames - 1) * self.stride

    def cut(self, sample: Sample, start: int) -> dict[str, Any]:
        video = sample["image"]
        pixels = video.as_tensor()[:, start :: self.stride][:, : self.frames].float()
        pixels = functional.pad(pixels, [0, 0, 0, 0, 0, self.frames - pixels.shape[1]], value=self.fill)
        return {**sample, "image": centred(regridded(video, pixels, [start], [self.stride]))}


@dataclass
class Clipsd(_ClipCutter, MultiSampleTrait):
    """Up to `count` clips, spread evenly from the first frame to the last."""

    count: int

    def __post_init__(self) -> None:
        self._warned: set[str] = set()

    def __call__(self, data: Sample) -> list[dict[str, Any]]:
        last, name = self.last_start(data["image"]), name_of(data)
        if last < 0 and name not in self._warned:
            self._warned.add(name)
            logger.warning("%s is shorter than one clip, so it is padded with blank frames.", name)
        starts = np.unique(np.linspace(0, max(last, 0), self.count).round()).astype(int)
        return [self.cut(data, start) for start in starts.tolist()]


class RandClipd(_ClipCutter, Randomizable):
    """One clip from a random start."""

    def __call__(self, data: Sample) -> dict[str, Any]:
        return self.cut(data, self.R.randint(max(self.last_start(data["image"]), 0) + 1))


@dataclass
class CropToMaskd(ImageTransform):
    """Cut out the bounding box of "mask_label" (by default of every label) in the file "mask", if any.

    Args:
        widest_mm: A volume without a mask that is wider than this is unfit, since it is no single object.
    """

    widest_mm: float | None = None

    def apply(self, image: MetaTensor, sample: Sample) -> MetaTensor:
        if sample.get("mask") is None:
            self._check_width(image)
            return image
        path = sample["mask"]
        mask = once(sample, "mask", lambda: open_mask(path, sample), of=path)
        mask = once(sample, "aligned", lambda: _aligned(mask, image), of=mask)
        scan = Grid.of(image, scan_name_of(sample))
        key = ("placement", scan.shape, scan.affine.tobytes())
        grid = once(sample, key, lambda: _other_grid(mask, image, sample), of=mask)
        region = mask.region(sample.get("mask_label"))
        if grid is not None:
            region = _place(region, grid, scan, sample)
        if (count := np.count_nonzero(region.marked)) < FEW_VOXELS:
            raise UnfitInput(f"Its mask marks only {count} voxel(s), too few to tell anything by.")
        crop = take(image, region.box)
        check_contrast(crop)
        return crop

    def _check_width(self, image: MetaTensor) -> None:
        affine = image.affine.numpy()
        axis = int(np.abs(affine[0, :3]).argmax())
        width = image.shape[1 + axis] * voxel_sizes(affine)[axis]
        if self.widest_mm and image.meta["has_spacing"] and width > self.widest_mm:
            raise UnfitInput(
                f"The scan is {width:.0f} mm wide, but the network knows single organs. "
                "Give --mask to cut them out."
            )


def place_labels(label_map: LabelMap, image: MetaTensor, sample: Sample) -> np.ndarray:
    """The values of a label map with one layer, on the grid of `image`."""
    scan = Grid.of(image, scan_name_of(sample))
    if (grid := _other_grid(label_map, image, sample)) is None:
        return label_map.layers[0]
    if not is_crop_or_resampling(grid, scan):
        raise InputError(
            f"{grid.name} ({_describe(grid)}) is neither a crop nor a resampling of {scan.name} "
            f"({_describe(scan)}). Check that it is this scan's label map, and save it on the scan's grid."
        )
    placed = np.zeros(scan.shape, label_map.layers.dtype)
    if label_map.boxes:
        box = _place(label_map.region(None), grid, scan, sample).box
        to_labels = _shift([TIE] * 3) @ scan.indices_in(grid) @ _shift([part.start for part in box])
        placed[box] = _nearest(label_map.layers[0], to_labels, placed[box].shape)
    return placed


def _other_grid(mask: LabelMap, image: MetaTensor, sample: Sample) -> Grid | None:
    """The mask's grid, or `None` if it goes with `image` voxel for voxel."""
    scan, grid = Grid.of(image, scan_name_of(sample)), Grid.of(mask.image, mask.name)
    if same_voxels(scan, grid):
        return None
    # Cropping and resampling change the size. With the scan's size, the header is more likely wrong.
    if scan.shape == grid.shape and scan.corner_distances(grid).max() >= 0.5:
        raise InputError(
            f"{grid.name} has the size of {scan.name}, but its header places it elsewhere. "
            "If it was drawn on this scan, copy the scan's header."
        )
    if max(scan.share_in(grid), grid.share_in(scan)) < LEAST_OVERLAP:
        raise InputError(
            f"{grid.name} is not on the grid of {scan.name}, and its header places it elsewhere. "
            "Give this scan's mask, saved with its geometry."
        )
    logger.info("%s is placed on %s by its affine.", grid.name, scan.name)
    return grid


def _aligned(mask: LabelMap, scan: MetaTensor) -> LabelMap:
    return mask if (image := aligned(mask.image, scan)) is mask.image else LabelMap(image, mask.name)


def _describe(grid: Grid) -> str:
    sizes = " x ".join(f"{size:.3g}" for size in voxel_sizes(grid.affine))
    return f"{format_shape(grid.shape)} voxels of {sizes} mm"


def _place(region: Region, grid: Grid, scan: Grid, sample: Sample) -> Region:
    """The voxels of `scan` whose nearest voxel of `grid` is in `region`."""
    grid = grid._replace(affine=grid.affine @ _shift([part.start for part in region.box]))
    to_scan = grid.indices_in(scan)
    reach = apply_affine(to_scan, corners([(-0.5, count - 0.5) for count in region.marked.shape]))
    if not inside(reach, scan.shape).all():
        share = inside(apply_affine(to_scan, _some_indices(region.marked)), scan.shape).mean()
        outside = f"{1 - share:.0%} of what {grid.name} marks for {name_of(sample)} lies outside the scan."
        if share < LEAST_OVERLAP:
            raise InputError(f"{outside} Give this scan's mask.")
        if share < NEARLY_ALL:
            logger.info("%s The rest is used.", outside)
    start = np.floor(reach.min(axis=0)).astype(int).clip(0)
    stop = (np.ceil(reach.max(axis=0)).astype(int) + 1).clip(max=scan.shape)
    to_mask = _shift([TIE] * 3) @ scan.indices_in(grid) @ _shift(start.tolist())
    foreground = _nearest(region.marked, to_mask, tuple(stop - start))
    if not foreground.any():
        raise InputError(f"What {grid.name} marks for {name_of(sample)} is thinner than the scan's voxels.")
    box = bounding_box(foreground)
    moved = (slice(first + part.start, first + part.stop) for first, part in zip(start, box, strict=True))
    return Region(tuple(moved), foreground[box])


def _nearest(foreground: np.ndarray, matrix: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if not np.allclose(matrix[:3, :3], np.diag(matrix.diagonal()[:3]), atol=1e-7):
        return ndimage.affine_transform(foreground, matrix, output_shape=shape, order=0, mode="grid-constant")
    # Parallel axes, the usual case, need only indexing, which is many times faster.
    foreground = np.pad(foreground, 1)
    for axis in reversed(range(3)):
        indices = np.rint(matrix[axis, axis] * np.arange(shape[axis]) + matrix[axis, 3]).astype(int)
        foreground = foreground.take(indices + 1, axis, mode="clip")
    return foreground


def _some_indices(foreground: np.ndarray) -> np.ndarray:
    voxels = np.flatnonzero(foreground)
    return np.column_stack(np.unravel_index(voxels[:: len(voxels) // 100_000 + 1], foreground.shape))


def _shift(offset: Sequence[float]) -> np.ndarray:
    return from_matvec(np.eye(3), np.array(offset))
