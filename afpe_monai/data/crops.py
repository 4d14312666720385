"""Training crops for segmentation, drawn and augmented on the device."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from afpe_monai.errors import InputError
from afpe_monai.networks.blocks import APART
from afpe_monai.tasks.segmentation import MAX_STRUCTURES, UNLABELLED

# An image `(channels, rows, columns[, slices])` of 0 to 255, its label map with one channel, and its spacing.
Stack = tuple[Tensor, Tensor, Any]
# A mean and a standard deviation for all scans, or "scan" for those of each scan's own channels.
Normalization = Sequence[float] | str

MEMORY_BUDGET = 2 * 2**30
POINTS = 512  # Foreground voxels that are kept of each case, shared equally among its structures.
THICKEST_IN_PIXELS = 6  # Simulated slices are up to this thick, or as thick as the thickest case's.
LARGEST_FACTOR = 7
FEWEST_SLICES = 3
SLICES_BEYOND = 2
LEAST_STD = 1.0


@dataclass(frozen=True)
class Augmentation:
    """Each change as its probability and its largest size. A factor's size is that of its logarithm.

    Attributes:
        rotation: Within the slice, in radians.
        zoom: A factor, along all axes.
        elastic: A smooth shift, as a part of the crop's side.
        gamma: An exponent.
        bias_field: A smooth factor.
        blur: The share of a 3 × 3 mean.
        contrast: A factor.
        brightness: A shift, in standard deviations.
        noise: Gaussian, in standard deviations.
        thicker: The probability of averaging several slices into one.
        thinner: The probability of interpolating a slice between each two, where they are thick.
        beyond: The probability of going on past an end slice that holds no structure, by repeating it.
    """

    rotation: tuple[float, float] = (0.6, 0.5)
    zoom: tuple[float, float] = (0.6, 0.25)
    elastic: tuple[float, float] = (0.3, 0.02)
    gamma: tuple[float, float] = (0.5, 0.45)
    bias_field: tuple[float, float] = (0.3, 0.3)
    blur: tuple[float, float] = (0.25, 1.0)
    contrast: tuple[float, float] = (0.5, 0.3)
    brightness: tuple[float, float] = (0.5, 0.2)
    noise: tuple[float, float] = (0.2, 0.15)
    thicker: float = 0.5
    thinner: float = 0.05
    beyond: float = 0.0


class CropSampler:
    """Holds the training cases on a device, without padding. Each call draws a batch there.

    A call uses torch's global generator and fixed shapes, and reads nothing back to the host.
    Where a case has fewer slices than a crop, further cases fill the row, `APART` mm away in "positions".

    Args:
        cases: Each is `(image, label, spacing)`, as `ToStackd` leaves them. They may be read on demand.
        crop_size: Rows and columns, and for volumes slices.
        batch_size: Rows in a batch.
        device: Where the cases are held.
        normalization: As for `normalize`.
        mirror_axes: The axes along which to mirror half of the crops. See `find_mirror_axes`.
        foreground: The share of crops that lie at a structure.
        last_foreground: The highest label that is a structure.
        augmentation: How crops are changed.
        pack: With `False`, a row holds one case and then padding, for networks that take no positions.
        memory_budget: Bytes for the cases. If they need more, a subset is held, which `rotate` replaces.

    Attributes:
        held_share: The part of the cases' bytes that is held at a time.
    """

    def __init__(
        self,
        cases: Sequence[Stack],
        crop_size: Sequence[int],
        batch_size: int,
        device: torch.device | str = "cpu",
        *,
        normalization: Normalization = "scan",
        mirror_axes: Sequence[int] = (),
        foreground: float = 0.75,
        last_foreground: int = MAX_STRUCTURES,
        augmentation: Augmentation = Augmentation(),
        pack: bool = True,
        memory_budget: int = MEMORY_BUDGET,
    ) -> None:
        if not len(cases):
            raise InputError("There are no cases to train on.")
        self.cases, self.batch_size, self.device = cases, batch_size, torch.device(device)
        self.foreground, self.augmentation, self.pack = foreground, augmentation, pack
        self.dims, self.crop_size = len(crop_size), (*crop_size, 1)[:3]
        tables = zip(*(_summarize(cases[index], last_foreground) for index in range(len(cases))), strict=True)
        shapes, spacings, histograms, points, empty_ends = (torch.stack(table) for table in tables)
        factors = _largest_factors(shapes, spacings) if self.dims == 3 and augmentation.thicker else 1
        self._factors = (torch.ones(len(cases)) * factors).to(device)
        self._taps = int(torch.as_tensor(factors).max()) // 2 * 2 + 1
        if self.dims == 3 and augmentation.thinner:
            self._taps = max(self._taps, 3)
        self._runs = math.ceil(self.crop_size[2] / (shapes[:, 2] // factors).min())
        self._shapes, self._spacings = shapes.to(device), spacings.to(device)
        self._histograms, self._points = histograms.to(device), points.to(device)
        self._empty_ends = empty_ends.to(device)
        self._statistics = None if normalization == "scan" else tuple(map(float, normalization))
        self._mirrors = torch.tensor([axis in mirror_axes for axis in range(3)]).to(device)
        self._crop = torch.tensor(self.crop_size).to(device)

        # A wide window leaves float16, whose fractions carry the soft tissues.
        channels, dtype = histograms.shape[1], as_stack(cases[0])[0].dtype
        self._voxels = shapes.prod(1).tolist()
        room = min(sum(self._voxels), max(memory_budget // (channels * dtype.itemsize + 1), *self._voxels))
        self.held_share = room / sum(self._voxels)
        self._images = torch.empty(room, channels, dtype=dtype, device=device)
        self._labels = torch.empty(room, dtype=torch.uint8, device=device)
        self._starts = torch.zeros(len(cases), dtype=torch.long, device=device)
        self._held = torch.zeros_like(self._starts)
        self._count = torch.zeros((), dtype=torch.long, device=device)
        self._load(0)

    def __len__(self) -> int:
        """Batches in an epoch: together they have a crop for each case."""
        return math.ceil(len(self.cases) / self.batch_size)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return (self() for _ in range(len(self)))

    def rotate(self, turn: int) -> None:
        """Hold the random subset number `turn`, unless all cases fit."""
        if self.held_share < 1 and turn != self._turn:
            self._load(turn)

    def __call__(self) -> dict[str, Tensor]:
        """Draw a batch.

        Returns:
            "image" `(batch, channels, *crop_size)`, normalised; "label" `(batch, 1, *crop_size)`, which is
            `UNLABELLED` outside the scan and on interpolated slices; "spacing" `(batch, axes)` of each row's
            first crop; and for packed volumes "positions" `(batch, slices)` in mm.
        """
        # A run is the slices of one crop. What is random is drawn for runs, and then given to their slices.
        runs = self.batch_size * self._runs
        case = self._held[(self._uniform(runs) * self._count).long().minimum(self._count - 1)]
        step = self._draw_steps(case)
        centre = self._draw_centres(case)
        signs = 1 - 2 * ((self._uniform(runs, 3) < 0.5) & self._mirrors)
        zoom = self._amount(self.augmentation.zoom).exp()
        run, number, depth = self._draw_slices(case, step, centre[:, 2], signs[:, 2])

        rows, columns = self._draw_grid(run, centre[:, :2], signs[:, :2] * zoom[:, None])
        image, label, inside = self._read(case[run], rows, columns, depth, step[run])
        if not self.pack:
            inside = inside & (run % self._runs == 0)[:, None, None]
        image = self._change_intensity(image, case, run) * inside[:, None]
        label = label.masked_fill(~inside | (depth != depth.round())[:, None, None], UNLABELLED)

        spacing = self._spacings[case].clone()
        spacing[:, 2] *= step / zoom
        batch = {"spacing": spacing[:: self._runs, : self.dims]}
        if self.dims == 2:
            return batch | {"image": image, "label": label[:, None]}
        positions = (number * spacing[run, 2]).view(self.batch_size, -1)
        positions = positions + (run % self._runs).view_as(positions) * 2 * APART
        image, label = (each.unflatten(0, positions.shape).movedim(1, -1) for each in (image, label[:, None]))
        return batch | {"image": image, "label": label} | ({"positions": positions} if self.pack else {})

    def _load(self, turn: int) -> None:
        self._turn = turn
        order = np.random.default_rng(turn).permutation(len(self._voxels))
        ends = np.cumsum(np.take(self._voxels, order))
        held = order[ends <= len(self._labels)].tolist()
        for place, index in enumerate(held):
            image, label, _ = as_stack(self.cases[index])
            start, end = int(ends[place]) - self._voxels[index], int(ends[place])
            self._images[start:end] = image.permute(3, 1, 2, 0).flatten(0, 2)
            self._labels[start:end] = label.permute(2, 0, 1).flatten()
            self._starts[index], self._held[place] = start, index
        self._count.fill_(len(held))

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.device)

    def _amount(self, change: tuple[float, float], *shape: int) -> Tensor:
        """For each run, `shape` numbers of either sign, or zeros if it goes without the change."""
        (probability, size), runs = change, self.batch_size * self._runs
        applies = self._uniform(runs, *[1] * len(shape)) < probability
        return (2 * self._uniform(runs, *shape) - 1) * size * applies

    def _draw_steps(self, case: Tensor) -> Tensor:
        """The step between a run's slices, in those of its case: a half, or a whole number."""
        choice, largest, spacing = self._uniform(len(case)), self._factors[case], self._spacings[case]
        thick = (2 + self._uniform(len(case)) * (largest - 1)).floor().minimum(largest)
        step = torch.where(choice < self.augmentation.thicker, thick, 1.0)
        can_halve = (spacing[:, 2] >= 2 * spacing[:, 0]) & (self._shapes[case, 2] > 1)
        return torch.where(can_halve & (1 - choice < self.augmentation.thinner), 0.5, step)

    def _draw_centres(self, case: Tensor) -> Tensor:
        """Voxel coordinates, such that a crop overhangs its scan's sides by little more than it must."""
        runs, last = len(case), self._shapes[case] - 1
        point = self._points[case, torch.randint(POINTS, (runs,), device=self.device)]
        near = point + (self._uniform(runs, 3) - 0.5) * self._crop * 0.6
        centre = torch.where(self._uniform(runs, 1) < self.foreground, near, self._uniform(runs, 3) * last)
        slack = ((last + 1 - self._crop) / 2).clamp(min=0) + self._crop / 10
        within = last / 2 + (centre - last / 2).clamp(-slack, slack)
        return torch.cat([within[:, :2], centre[:, 2:]], 1)

    def _draw_slices(self, case: Tensor, step: Tensor, centre: Tensor, sign: Tensor) -> tuple[Tensor, ...]:
        """For each slice of the batch: its run, its number in the run, and its coordinate in the case."""
        slices, depth = self.crop_size[2], self._shapes[case, 2]
        fitting = torch.where(step < 1, 2 * depth - 1, depth // step).view(self.batch_size, -1)
        ends = fitting.cumsum(1).clamp(max=slices)
        starts = functional.pad(ends[:, :-1], [1, 0])
        span = ((ends - starts).flatten() - 1) * step
        margin = ((step - 1) / 2).floor().clamp(min=0)  # Keeps a thick slice inside the scan.
        lowest, highest = margin, (depth - 1 - margin - span).floor()
        if self.augmentation.beyond:
            goes_on = self._empty_ends[case] & (self._uniform(len(case), 1) < self.augmentation.beyond)
            below, above = (goes_on * SLICES_BEYOND).unbind(1)
            lowest, highest = lowest - below, highest + above
        first = (centre - span / 2).round().minimum(highest).maximum(lowest)
        first = torch.where(sign < 0, first + span, first)

        slots = torch.arange(slices, device=self.device)
        in_row = (slots[:, None] >= ends[:, None]).sum(2)
        run = (in_row + self._runs * torch.arange(self.batch_size, device=self.device)[:, None]).flatten()
        number = (slots - starts.gather(1, in_row)).flatten()
        return run, number, first[run] + number * (step * sign)[run]

    def _draw_grid(self, run: Tensor, centre: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The row and the column in its case of each pixel, both `(slices, rows, columns)`."""
        plane = self.crop_size[:2]
        down, across = (torch.arange(side, device=self.device) - (side - 1) / 2 for side in plane)
        # Unless a crop is warped, its pixels then lie on the scan's, and stay as sharp as in prediction.
        centre = torch.stack(
            [(centre[:, 0] + down[0]).round() - down[0], (centre[:, 1] + across[0]).round() - across[0]], 1
        )
        down, across = down[:, None] * scale[:, 0, None, None], across * scale[:, 1, None, None]
        angle = self._amount(self.augmentation.rotation, 1, 1)
        grid = torch.stack(
            [angle.cos() * down + angle.sin() * across, angle.cos() * across - angle.sin() * down], 1
        )
        bend = functional.interpolate(self._amount(self.augmentation.elastic, 2, 5, 5), plane, mode="bicubic")
        rows, columns = (grid + bend * max(plane) + centre[..., None, None])[run].unbind(1)
        return rows, columns

    def _read(
        self, case: Tensor, rows: Tensor, columns: Tensor, depth: Tensor, step: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each slice's pixels `(slices, channels, rows, columns)`, its labels, and where it is in the scan.

        A thick slice is the mean over a slab that is centred on the slice whose labels it gets. With an even
        factor, the outermost two therefore count half.
        """
        height, width, count = self._shapes[case, :, None, None].unbind(1)
        inside = (rows >= -0.5) & (rows < height - 0.5) & (columns >= -0.5) & (columns < width - 0.5)
        rows, columns = rows.clamp(min=0).minimum(height - 1), columns.clamp(min=0).minimum(width - 1)
        top, left = rows.long(), columns.long()
        down, across = rows - top, columns - left
        corner, below, beside = top * width + left, (down > 0) * width, across > 0

        taps = depth.round()[:, None] + torch.arange(self._taps, device=self.device) - self._taps // 2
        shares = ((step.clamp(min=1)[:, None] + 1) / 2 - (taps - depth[:, None]).abs()).clamp(0, 1)
        shares = shares / shares.sum(1, keepdim=True)
        planes = taps.long().clamp(min=0).minimum(count[..., 0] - 1) * (height * width)[..., 0]
        planes = (planes + self._starts[case, None])[..., None, None]

        def pixels(offsets: Tensor) -> Tensor:
            indices = planes + offsets[:, None]
            values = self._images.index_select(0, indices.flatten()).view(*indices.shape, -1)
            return (values.float() * shares[..., None, None, None]).sum(1)

        upper, lower = (
            pixels(at).lerp(pixels(at + beside), across[..., None]) for at in (corner, corner + below)
        )
        nearest = planes[:, self._taps // 2] + corner + (down > 0.5) * width + (across > 0.5)
        return upper.lerp(lower, down[..., None]).movedim(-1, 1), self._labels[nearest], inside

    def _change_intensity(self, image: Tensor, case: Tensor, run: Tensor) -> Tensor:
        """Normalise as `normalize` would a scan with this gamma, and add the other changes."""
        changes, channels = self.augmentation, image.shape[1]
        gamma = self._amount(changes.gamma, channels, 1).exp()
        if self._statistics is None:
            levels = 255 * (torch.arange(256, device=self.device) / 255) ** gamma
            mean, std = (each[run, :, None, None] for each in _moments(self._histograms[case], levels))
            field = self._amount(changes.bias_field, channels, 3, 3)
            field = functional.interpolate(field, self.crop_size[:2], mode="bicubic").exp()[run]
            image = (255 * (image / 255) ** gamma[run, ..., None] * field - mean) / std
        else:  # Hounsfield units mean something: no scanner bends them, so only the milder changes apply.
            image = (image - self._statistics[0]) / self._statistics[1]
        contrast, brightness, blur, noise = (
            self._amount(change, channels, 1, 1)[run]
            for change in (changes.contrast, changes.brightness, changes.blur, changes.noise)
        )
        image = image.lerp(functional.avg_pool2d(image, 3, 1, 1, count_include_pad=False), blur.abs())
        return image * contrast.exp() + brightness + torch.randn_like(image) * noise


def normalize(image: Tensor, normalization: Normalization = "scan") -> Tensor:
    """The network's input for a whole scan `(channels, *axes)` of 0 to 255, as in training."""
    moments = _moments(_histograms(image), torch.arange(256.0)) if normalization == "scan" else normalization
    mean, std = (torch.as_tensor(each).view(-1, *[1] * (image.dim() - 1)) for each in moments)
    return image.to(torch.float32, copy=True).sub_(mean).div_(std)


def as_stack(case: Stack) -> tuple[Tensor, Tensor, Tensor]:
    """Pixels `(channels, rows, columns, slices)`, labels without a channel axis, and three steps."""
    image, label = (each.as_subclass(Tensor) for each in case[:2])
    if label.shape != (1, *image.shape[1:]):
        raise InputError(f"A label map of {list(label.shape)} does not fit an image of {list(image.shape)}.")
    if image.dim() == 3:
        image, label = image[..., None], label[..., None]
    return (
        image.half() if image.is_floating_point() else image.byte(),
        label[0].byte(),
        torch.tensor([*map(float, case[2]), 1.0][:3]),
    )


def structure_points(label: Tensor, count: int, last: int = MAX_STRUCTURES) -> dict[int, np.ndarray]:
    """`count` voxels `(count, axes)` of each label up to `last`, spread evenly over its voxels."""
    values, points = label.numpy(), {}
    for value, box in enumerate(ndimage.find_objects(values, last), 1):
        if box is not None:
            mask = values[box] == value
            indices = np.random.default_rng(0).choice(np.flatnonzero(mask), count)
            points[value] = np.stack(np.unravel_index(indices, mask.shape), 1) + [side.start for side in box]
    return points


def _summarize(case: Stack, last: int) -> tuple[Tensor, ...]:
    """Shape, spacing, histograms, points that take the structures in turn, and which ends are empty."""
    image, label, spacing = as_stack(case)
    found = structure_points(label, POINTS, last) or structure_points((label != UNLABELLED).byte(), POINTS)
    if not found:
        raise InputError("A training case has no labelled voxel. Label some, or remove it.")
    points = np.stack(list(found.values()), 1).reshape(-1, 3)[:POINTS]
    empty_ends = ~label[..., [0, -1]].bool().flatten(0, 1).any(0)
    return torch.tensor(label.shape), spacing, _histograms(image), torch.from_numpy(points).int(), empty_ends


def _largest_factors(shapes: Tensor, spacings: Tensor) -> Tensor:
    """How many of each case's slices may be averaged into one."""
    thickest = (THICKEST_IN_PIXELS * spacings[:, 0]).maximum(spacings[:, 2].max())
    factors = (thickest / spacings[:, 2]).round().minimum(shapes[:, 2] // FEWEST_SLICES)
    return factors.clamp(1, LARGEST_FACTOR)


def _bytes(image: Tensor) -> Tensor:
    return (image.round().clamp_(0, 255) if image.is_floating_point() else image).byte()


def _histograms(image: Tensor) -> Tensor:
    counts = torch.stack([_bytes(channel).flatten().bincount(minlength=256) for channel in image]).cpu()
    return counts / counts.sum(1, keepdim=True)


def _moments(histograms: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    mean = (histograms * levels).sum(-1)
    variance = (histograms * (levels - mean[..., None]) ** 2).sum(-1)
    return mean, variance.sqrt().clamp(min=LEAST_STD)
