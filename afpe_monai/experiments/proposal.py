"""What `plan` measures in a data set, and the settings that follow from that, each with its reason."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from monai.transforms import Compose
from tqdm import tqdm

from afpe_monai.bundle.config import Config
from afpe_monai.data.batches import collate, geometry_of, to_device
from afpe_monai.data.cases import Case
from afpe_monai.data.dataset import Preprocessor
from afpe_monai.data.preprocessing import WIDEST_SLICE
from afpe_monai.data.scan_types import ScanType
from afpe_monai.data.sources.manifest import as_names
from afpe_monai.data.transforms.augmentation import augment
from afpe_monai.encodings.scales import THICK_SLICE_BASE, correlation_length
from afpe_monai.errors import InputError
from afpe_monai.networks.base import adapt
from afpe_monai.networks.positions import patch_grid, per_axis
from afpe_monai.terminal import format_table
from afpe_monai.workflow.datasets import crop_sampler, dataset
from afpe_monai.workflow.optimization import Precision, build_optimizer

MAX_CASES = 200
TIMED_CASES = 8
TIMED_STEPS = 5


@dataclass(frozen=True)
class Measurements:
    """Voxel counts and spacings `(cases, spatial axes)`, as the files hold them."""

    size: np.ndarray
    spacing: np.ndarray
    has_spacing: bool
    channels: int
    reading_seconds: float

    @property
    def extent(self) -> np.ndarray:
        """In mm, or in the files' pixels if some state no spacing."""
        return self.size * self.spacing if self.has_spacing else self.size

    def describe(self, scan: ScanType) -> str:
        quantities = {"voxels": self.size}
        if self.has_spacing:
            quantities |= {"spacing, mm": self.spacing, "extent, mm": self.extent}
        rows = [
            [
                name,
                *(
                    "{:.4g} ({:.4g} to {:.4g})".format(*each)
                    for each in np.percentile(values, [50, 10, 90], axis=0).T
                ),
            ]
            for name, values in quantities.items()
        ]
        return format_table(["", *(scan.axes[axis] for axis in scan.spatial_axes)], rows)


def measure(cases: Sequence[Case], load: Compose, scan: ScanType) -> Measurements:
    """Measure up to `MAX_CASES` cases, evenly spread, as `load` leaves them."""
    if not cases:
        raise InputError("The data set has no training cases to measure.")
    rows, started, preprocess = [], time.perf_counter(), Preprocessor(load)
    for case in tqdm(cases[:: math.ceil(len(cases) / MAX_CASES)], "Measuring", leave=False, disable=None):
        image = preprocess(case)["image"]
        size, spacing = np.array(image.shape[1:]), image.affine[:3, :3].norm(dim=0).numpy()
        rows.append(
            (size[scan.spatial_axes], spacing[scan.spatial_axes], image.meta["has_spacing"], len(image))
        )
    sizes, spacings, has_spacing, channels = map(np.array, zip(*rows, strict=True))
    seconds = (time.perf_counter() - started) / len(rows)
    return Measurements(sizes, spacings, bool(has_spacing.all()), int(np.median(channels)), seconds)


def estimate_seconds(config: Config, measured: Measurements) -> tuple[float, float]:
    """For preparing each case once, and for all epochs. Scoring a sample costs half a step."""
    settings, splits = config.settings, config.objects["cohort"].splits
    extracting, step = _time_steps(config, splits["train"][:TIMED_CASES])
    scored = len(splits["val"]) * (settings.clips or 1) / settings.val_interval
    once = (measured.reading_seconds * max(len(as_names(settings.series)), 1) + extracting) * sum(
        map(len, splits.values())
    )
    return once, step * (len(splits["train"]) + scored / 2) * settings.epochs


def _time_steps(config: Config, cases: Sequence[Case]) -> tuple[float, float]:
    """The seconds that a frozen backbone takes for one case, and that a case adds to an epoch."""
    settings, device, data = config.settings, config.device, dataset(config, "train", cases)
    network, count = (
        cast(Any, adapt(config.build("network_def")).to(device)),
        settings.samples_at_once or settings.batch_size,
    )
    precision, is_frozen, seconds = Precision(settings.amp, device, network), settings.train_blocks == 0, []
    sampler = crop_sampler(config, data, network, count) if "sampler" in config.items["train"] else None
    optimizer, task = build_optimizer(config, network), config.objects["cohort"].task
    for _ in range(2 if is_frozen else 1 + TIMED_STEPS):  # The first fills the cache.
        started = time.perf_counter()
        rows = range(1 if is_frozen else count)
        batch: Any = sampler() if sampler else to_device(collate([data[n % len(data)] for n in rows]), device)
        for transform in [] if is_frozen else config.build("train#augmentation"):
            batch = augment(batch, transform)
        image, geometry, extracted = batch["image"], geometry_of(batch), started
        if is_frozen:
            with torch.no_grad():
                image = network.extract(image).cpu().to(device)  # waits for a GPU
            # The first sample, `count` times. With series, `slots` repeats its images.
            inputs = {"image": image, **geometry}
            repeated = ("slots", "frames", "covariates") if "slots" in inputs else inputs
            inputs |= {name: inputs[name][[0] * count] for name in repeated if name in inputs}
            image, geometry, extracted = inputs.pop("image"), inputs, time.perf_counter()
        with precision.autocast(count):
            output = network(image, **geometry).float()
        loss = task.losses(output, batch["label"]).sum() if sampler else output.sum()
        loss.backward()
        optimizer.step()
        loss.item()  # waits for a GPU
        seconds.append((extracted - started, (time.perf_counter() - extracted) / count))
    return tuple(np.mean(seconds[1:], axis=0))


# Cases whose fields of view differ by more than this no longer agree on what "0 to 1" means.
MIXED_EXTENT = 1.1
# By the number of spatial axes and whether there is time: what one image, volume or frame may cost.
MAX_VOXELS = {(2, False): 224**2, (3, False): 2**17, (2, True): 112**2}
MAX_PATCHES = {(2, False): 196, (3, False): 512, (2, True): 49}
SMALLEST_PATCH = 4
STEPS = 3000
EPOCHS = (20, 300)
VALIDATIONS = 30
FEWEST_SLICES = 6
# What a pretrained backbone is shown. Below the least side, a slice has too few patches for it.
BACKBONE_SIDES = {(2, False): (84, 224), (3, False): (84, 112), (2, True): (84, 112)}
BACKBONE_SLICES = 32
WIDE_MM = 200
SHRUNK = 1.5


@dataclass
class Proposal:
    """Settings and their reasons. What the user has stated is kept."""

    stated: Mapping[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)

    def choose(self, name: str, value: Any, reason: str) -> Any:
        if name in self.stated:
            value, reason = self.stated[name], "as you gave it"
        self.settings[name] = value
        self.reasons.append(f"{name} {value}: {reason}.")
        return value


def propose_geometry(
    proposal: Proposal,
    measured: Measurements,
    scan: ScanType,
    pretrained: bool = False,
    has_series: bool = False,
) -> None:
    """Choose the coordinates, the size, any patch and the scales of the spatial axes."""
    extent = np.median(measured.extent, axis=0)
    low, high = np.percentile(measured.extent, [10, 90], axis=0)
    physical = measured.has_spacing and bool((high / low > MIXED_EXTENT).any())
    if has_series and scan.has_slices and measured.has_spacing:
        physical, why = True, "series then share the patient's coordinates"
    elif physical:
        why = (
            f"fields of view differ by up to {(high / low).max():.1f}×, so only mm mean the same in each case"
        )
    else:
        why = (
            "all cases have about the same field of view"
            if measured.has_spacing
            else "some cases state no spacing"
        )
    proposal.choose("coordinates", "physical" if physical else "normalized", why)

    if pretrained:
        _propose_slices(proposal, measured, scan)
    else:
        _propose_patches(proposal, measured, scan, physical)

    length = correlation_length(THICK_SLICE_BASE) * float(np.exp(np.log(extent).mean()))
    scales = [float(f"{correlation_length(length / each):.3g}") for each in extent]
    why = "one correlation length on all spatial axes, a third of the typical extent"
    proposal.choose("scales", f"{length:.3g} mm" if physical else scales, why)
    if not physical:
        proposal.settings["tied_axes"] = []  # the scales of the bundle's tied axes may now differ


def advise_cropping(proposal: Proposal, measured: Measurements) -> None:
    """Say so if `image_size` shrinks a wide field of view, in which one organ is then a few pixels."""
    width, pixels = (np.median(each, axis=0)[:2].max() for each in (measured.extent, measured.size))
    shown = max(per_axis("image_size", proposal.settings["image_size"], 3)[:2])
    if measured.has_spacing and width > WIDE_MM and pixels > SHRUNK * shown:
        proposal.reasons.append(
            f"The scans are {width:.0f} mm wide, and shrink from {pixels:.0f} to {shown} pixels. "
            "If the answer lies in one organ, cut them to it: give a column mask, or a segmenter's "
            "predictions.csv as --segmented."
        )


def _propose_slices(proposal: Proposal, measured: Measurements, scan: ScanType) -> None:
    least, most = BACKBONE_SIDES[len(scan.spatial_axes), scan.has_time]
    native = np.percentile(measured.size, 90, axis=0).round().astype(int)
    plane = np.median(measured.extent, axis=0)[:2]
    sides = (plane / plane.max() * np.clip(native[:2].max(), least, most)).round().clip(min=least).astype(int)
    size = [*sides.tolist(), *native[2:].clip(max=BACKBONE_SLICES).tolist()]
    slices = f", and up to {BACKBONE_SLICES} slices" * scan.has_slices
    proposal.choose("image_size", size, f"the backbone gets {least} to {most} pixels on a side{slices}")


def _propose_patches(proposal: Proposal, measured: Measurements, scan: ScanType, physical: bool) -> None:
    budget, extent = (len(scan.spatial_axes), scan.has_time), np.median(measured.extent, axis=0)
    native = np.percentile(measured.size, 90, axis=0).round().astype(int)
    size = _shrink(native, extent, MAX_VOXELS[budget])
    why = (
        "as in the files"
        if size == native.tolist()
        else f"the finest axes shrink until {MAX_VOXELS[budget]:,} voxels do"
    )
    size = per_axis("image_size", proposal.choose("image_size", size, why), len(extent))

    # A volume's short axes are not stretched: none in mm, and otherwise only those within the slice.
    kept = np.array([physical, physical, True]) if scan.has_slices else np.zeros(2, dtype=bool)
    grid = np.where(kept, np.minimum(np.median(measured.size, axis=0), size), size).astype(int)
    voxel = extent / grid
    for finest in range(SMALLEST_PATCH, grid.max() + SMALLEST_PATCH):
        patch = np.clip(np.round(finest * voxel.min() / voxel), 1, grid).astype(int).tolist()
        if (patches := math.prod(patch_grid(grid.tolist(), patch))) <= MAX_PATCHES[budget]:
            break
    unit = "mm" if measured.has_spacing else "source pixels"
    why = (
        f"about {finest * voxel.min():.3g} {unit} on every axis, which makes {patches} patches of a typical "
    )
    proposal.choose(
        "patch_size", [2] * scan.has_time + patch, why + ("pair of frames" if scan.has_time else "case")
    )
    if scan.has_slices:
        why = f"training thins the slices at random, but leaves a typical case {FEWEST_SLICES} or more"
        proposal.choose("max_slice_step", int(np.clip(grid[-1] // FEWEST_SLICES, 1, 7)), why)


def add_time(proposal: Proposal, scale: float, seconds: float) -> None:
    """Put the bundle's own `scale` in time, over a clip of `seconds`, before the spatial scales."""
    length, spatial = f"{correlation_length(scale) * seconds:.2g} s", proposal.settings["scales"]
    proposal.settings["scales"] = (
        f"{length}, {spatial}" if isinstance(spatial, str) else [round(scale, 3), *spatial]
    )
    proposal.reasons.append(f"time: as in the bundle, a correlation length of {length}.")


def propose_schedule(proposal: Proposal, cases: int) -> None:
    size = int(np.clip(2 ** math.floor(math.log2(max(cases / 8, 1))), 4, 32))
    size = proposal.choose(
        "batch_size", size, f"a power of two from 4 to 32, near an eighth of {cases:,} training cases"
    )
    steps = math.ceil(cases / size)
    epochs = int(np.clip(round(STEPS / steps), *EPOCHS))
    epochs = proposal.choose(
        "epochs", epochs, f"{epochs * steps:,} steps in all; the best validation epoch is kept"
    )
    proposal.settings["val_interval"] = proposal.stated.get("val_interval", math.ceil(epochs / VALIDATIONS))


def _shrink(size: np.ndarray, extent: np.ndarray, voxels: int) -> list[int]:
    """Take a voxel off the finest axis until the budget holds, so that thick slices are the last to go."""
    size = size.copy()
    while size.prod() > voxels:
        size[np.where(size > 1, extent / size, np.inf).argmin()] -= 1
    return size.tolist()


SHORT_RUN = 1000  # steps
_FROM_THE_DATA = {
    "pixel_size": f"the scans' median, or coarser until a slice is {WIDEST_SLICE} pixels wide",
    "image_size": "as much of a typical slice as a step on this device affords",
    "slices": "at most half of a typical scan's; none is resampled",
    "batch_size": "three crops, or more where they are small",
    "features": "a level for each halving of the crop",
    "slice_step": "the lower quartile of the scans' own",
}


def propose_segmenter(proposal: Proposal, config: Config, fitted: Config) -> None:
    """What training would take from the data, with the reasons."""
    for name, reason in _FROM_THE_DATA.items():
        is_used = fitted.settings.spatial_dims == 3 or not name.startswith("slice")
        if config.items.get(name) == "auto" and is_used and fitted.items[name] is not None:
            proposal.choose(name, fitted.items[name], reason)
    if fitted.settings.steps:
        proposal.choose("steps", fitted.settings.steps, "a full run")
