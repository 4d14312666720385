"""What `plan` measures: the sizes and spacings of a data set's scans, and the time of a training step."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from monai.transforms import Compose
from tqdm import tqdm

from afpe_monai.bundle.resolve import Resolved
from afpe_monai.data.batches import collate, geometry_of
from afpe_monai.data.cases import Case
from afpe_monai.data.dataset import CachedCases, Preprocessor
from afpe_monai.data.scans import ScanType
from afpe_monai.errors import InputError
from afpe_monai.networks.plain import adapt
from afpe_monai.terminal import format_table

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


def time_step(recipe: Resolved, cases: Sequence[Case]) -> float:
    """The seconds that one case adds to an epoch: sampling, augmentation, and a pass both ways."""
    device = recipe.build("device")
    dataset = CachedCases(cases[:TIMED_CASES], recipe.build("reading"), recipe.build("train#sampling"))
    network, prepare = (
        adapt(recipe.build("network_def")).to(device),
        recipe.build("train#trainer#prepare_batch"),
    )
    inferer, count = recipe.build("train#inferer"), recipe.build("train#dataloader#batch_size")
    seconds = []
    for _ in range(1 + TIMED_STEPS):
        started = time.perf_counter()
        image, _, _, geometry = prepare(
            collate([dataset[row % len(dataset)] for row in range(count)]), device
        )
        loss = inferer(image, network, **geometry).sum()
        loss.backward()
        loss.item()  # waits for a GPU
        seconds.append(time.perf_counter() - started)
    return float(np.mean(seconds[1:])) / count  # the first step also fills the cache


def time_frozen(recipe: Resolved, cases: Sequence[Case]) -> tuple[float, float]:
    """The seconds that a frozen backbone takes for one case, and that the case then adds to an epoch."""
    device = recipe.build("device")
    dataset = CachedCases(cases[:TIMED_CASES], recipe.build("reading"), recipe.build("sampling"))
    network, batch = recipe.build("network_def").to(device), collate([dataset[0]])
    image, count = batch["image"].to(device), recipe.build("train#dataloader#batch_size")
    geometry = {name: value[0].to(device) for name, value in geometry_of(batch).items()}
    for _ in range(2):  # the first pass warms up
        started = time.perf_counter()
        with torch.no_grad():
            features = network.extract(image)[:1]
        features.sum().item()  # waits for a GPU
        extracted = time.perf_counter()
        loss = network(features.repeat_interleave(count, dim=0), **geometry).sum()
        loss.backward()
        loss.item()
    return extracted - started, (time.perf_counter() - extracted) / count
