"""What `plan` measures: the sizes and spacings of a data set's scans, and the time of a training step."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from monai.transforms import Compose
from tqdm import tqdm

from afpe_monai.bundle.config import Config
from afpe_monai.data.batches import collate, geometry_of, to_device
from afpe_monai.data.cases import Case
from afpe_monai.data.dataset import Preprocessor
from afpe_monai.data.scans import ScanType
from afpe_monai.data.transforms.augmentation import augment
from afpe_monai.errors import InputError
from afpe_monai.networks.plain import adapt
from afpe_monai.terminal import format_table
from afpe_monai.workflow.datasets import dataset
from afpe_monai.workflow.optimization import Precision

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


def estimate_seconds(config: Config, measured: Measurements) -> float:
    """For preparing each case once, and for all epochs. Scoring a sample costs half a step."""
    settings, splits = config.settings, config.objects["cohort"].splits
    extracting, step = _time_steps(config, splits["train"][:TIMED_CASES])
    scored = len(splits["val"]) * (settings.clips or 1) / settings.val_interval
    once = (measured.reading_seconds + extracting) * sum(map(len, splits.values()))
    return once + step * (len(splits["train"]) + scored / 2) * settings.epochs


def _time_steps(config: Config, cases: Sequence[Case]) -> tuple[float, float]:
    """The seconds that a frozen backbone takes for one case, and that a case adds to an epoch."""
    settings, device, data = config.settings, config.device, dataset(config, "train", cases)
    network, count = (
        cast(Any, adapt(config.build("network_def")).to(device)),
        settings.samples_at_once or settings.batch_size,
    )
    precision, is_frozen, seconds = Precision(settings.amp, device, network), settings.train_blocks == 0, []
    for _ in range(2 if is_frozen else 1 + TIMED_STEPS):  # The first fills the cache.
        started = time.perf_counter()
        batch = to_device(
            collate([data[row % len(data)] for row in range(1 if is_frozen else count)]), device
        )
        for transform in [] if is_frozen else config.build("train#augmentation"):
            batch = augment(batch, transform)
        image, geometry, extracted = batch["image"], geometry_of(batch), started
        if is_frozen:
            with torch.no_grad():
                image = (
                    network.extract(image)[:1].repeat_interleave(count, dim=0).cpu().to(device)
                )  # waits for a GPU
            geometry, extracted = {name: value[0] for name, value in geometry.items()}, time.perf_counter()
        with precision.autocast(count):
            loss = network(image, **geometry).float().sum()
        loss.backward()
        loss.item()  # waits for a GPU
        seconds.append((extracted - started, (time.perf_counter() - extracted) / count))
    return tuple(np.mean(seconds[1:], axis=0))
