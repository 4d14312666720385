"""Fitting a model's preprocessing, and a segmenter's crops, once, to its training cases."""

import logging
import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from monai.data import MetaTensor
from numpy.typing import ArrayLike
from scipy import ndimage

from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.crops import POINTS, Stack, as_stack, structure_points
from afpe_monai.data.dataset import Preprocessor
from afpe_monai.data.geometry import Source, stack_order, thick_axis
from afpe_monai.data.masks import bounding_box
from afpe_monai.data.scan import Scan
from afpe_monai.data.scan_types import scan_type
from afpe_monai.data.transforms.base import Sample, once
from afpe_monai.data.transforms.loading import ACQUIRED, AS_STORED, LoadScand
from afpe_monai.data.transforms.resampling import CropToMaskd
from afpe_monai.data.transforms.scaling import (
    BY_MODALITY,
    MEANINGS,
    RANGES,
    SAMPLED_VOXELS,
    SMALL,
    WINDOWED,
    Values,
    channels_of,
    thinned,
)
from afpe_monai.data.transforms.stacks import read_class_indices
from afpe_monai.errors import InputError
from afpe_monai.networks.positions import per_axis
from afpe_monai.tasks.segmentation import MAX_STRUCTURES, UNLABELLED, Segmentation

logger = logging.getLogger(__name__)

SAMPLED_SCANS = 16
WIDEST_SLICE = 256
SOFT_TISSUE_WINDOW = (-160, 240)
TISSUE = (-1024, 2000)  # HU. Below lies padding, and above metal.
SURROUNDINGS = 3  # Voxels around a structure.
NARROWEST_WINDOW = 100  # HU
LEAST_CHROMA = 16  # Grey levels. Compression tints grey images by fewer.
FITTED = ("intensity", "window", "pixel_size", "colour", "slice_axis")


class _Channel(NamedTuple):
    """What one channel of one training scan says. `needed` are the values that a window must hold."""

    case: str
    guess: str
    may_be_hu: bool
    is_stretched: bool
    bulk: tuple[float, float]
    needed: tuple[float, float] | None = None


def fit_preprocessing(kind: str, cohort: Cohort, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Decide each preprocessing setting that says "auto", from a sample of the training split.

    Args:
        kind: What the bundle reads, as for `LoadScand`.
        cohort: The labelled cases. Those with series are split into them.
        settings: The config's top-level settings. Those that it lacks are left out.

    Returns:
        Plain JSON values for `intensity`, `window`, `pixel_size`, `colour` and `slice_axis`, and for
        `value_range` and `axes` where these are `None`. They are stored in place of those settings.
    """
    wanted = [name for name in FITTED if "auto" in np.ravel(settings.get(name, "")).tolist()]
    wanted += [name for name in ("value_range", "axes") if settings.get(name, "") in (None, "auto")]
    cases, axes = cohort.splits["train"], None if "axes" in wanted else settings.get("axes")
    load = LoadScand(kind, settings.get("spacing"), axes=axes or "LPS")
    fitted: dict[str, Any] = dict.fromkeys(wanted) | {"window": list(SOFT_TISSUE_WINDOW), "colour": False}
    if kind != "volume":
        fitted |= {"intensity": "as_is", "colour": "colour" in wanted and _has_colour(cases, load)}
    elif all(isinstance(case.scan, np.ndarray) for case in cases):  # MedMNIST and phantoms are windowed.
        fitted["intensity"] = "by_file"
    elif set(wanted) - {"pixel_size", "colour"}:
        fitted |= _fit_volumes(cohort, load, settings.get("intensity", "auto"), "window" in wanted)
    if "pixel_size" in wanted and cohort.task.options["unit"] != "px":
        fitted["pixel_size"] = decide_pixel_size(measure_stacks(cases, load))[0]
    fitted = {name: fitted[name] for name in wanted}
    scales = np.ravel(fitted.get("intensity") or settings.get("intensity", "by_file")).tolist()
    is_volume, has_window = kind == "volume", not {*WINDOWED, "by_file"}.isdisjoint(scales)
    is_used = {"intensity": is_volume, "window": is_volume and has_window}
    if shown := [f"{name} {fitted[name]}" for name in FITTED if fitted.get(name) and is_used.get(name, True)]:
        logger.info("Fitted to the training scans: %s.", ", ".join(shown))
    return fitted


def measure_stacks(cases: Sequence[Case], load: LoadScand, in_mm: bool = True) -> list[Source]:
    """The geometry of a sample of the cases."""
    images = (sample["image"] for sample in _read_some(cases, replace(load, needs_spacing=in_mm)))
    return [Source.of(image, stack_order(image), in_mm) for image in images]


def decide_pixel_size(sources: Sequence[Source]) -> tuple[float, str]:
    """The millimetres per pixel at which a segmentation network sees its slices, and the reason."""
    if not sources:
        return 1.0, "since none of the sampled scans can be read"
    typical = np.median([min(source.spacing[:2]) for source in sources])
    extent = np.median([np.multiply(source.shape, source.spacing)[:2].max() for source in sources])
    if extent / typical <= WIDEST_SLICE:
        return float(f"{typical:.3g}"), f"the median of {len(sources)} sampled training scan(s)"
    return float(f"{extent / WIDEST_SLICE:.3g}"), f"which makes a typical slice {WIDEST_SLICE} pixels wide"


def _read_some(cases: Sequence[Case], load: LoadScand) -> Iterator[Sample]:
    """The loaded cases of some scans. What cannot be read is reported when all cases are."""
    scans = defaultdict(list)
    for case in cases:
        scans[id(case.scan) if isinstance(case.scan, np.ndarray) else case.scan, case.channels].append(case)
    preprocess = Preprocessor(load)
    for of_scan in random.Random(0).sample(list(scans.values()), min(len(scans), SAMPLED_SCANS)):
        for case in of_scan:
            with suppress(InputError):
                yield preprocess(case)


def _has_colour(cases: Sequence[Case], load: LoadScand) -> bool:
    if scan_type(load.kind).has_time:  # Video files are read as grey.
        cases = [case for case in cases if isinstance(case.scan, Scan)]
    images = (sample["image"].as_tensor().numpy() for sample in _read_some(cases, replace(load, colour=True)))
    return any(len(image) == 3 and np.mean(np.ptp(image, axis=0) > LEAST_CHROMA) > 1e-3 for image in images)


def _fit_volumes(cohort: Cohort, load: LoadScand, intensity: Any, fits_window: bool) -> dict[str, Any]:
    task = cohort.task if isinstance(cohort.task, Segmentation) else None
    series = sorted({case.series for case in cohort.splits["train"]} - {None})  # type: ignore[type-var]
    channels: list[Sequence[_Channel]] = []
    planes = set()
    for index in series or [None]:
        examined = []
        for sample in _read_some([case for case in cohort.splits["train"] if case.series == index], load):
            with suppress(InputError):
                examined.append(_examine(sample, _needed_values(sample, task) if fits_window else ()))
            planes.add(thick_axis(sample["image"]))
        if series and not any(examined):  # Reading all cases says why.
            examined = [[_Channel("", "percentile", False, False, (0, 0))]]
        # A series has one scale, as a channel has.
        channels += [[each for scan in examined for each in scan]] if series else _by_channel(examined)
    planes -= {None}
    given, scales = np.ravel(intensity).tolist(), []
    # Another count of channels is reported when the cases are read.
    for index in range(len(given) if len(given) > 1 else max(len(channels), 1)):
        scale = given[index % len(given)]
        if scale == "auto" and index < len(channels):
            scale = _choose_intensity(channels[index], *cohort.modalities[index : index + 1])
        scales.append("percentile" if scale == "auto" else scale)
    fitted = {
        "intensity": scales[0] if len(set(scales)) == 1 else scales,
        "window": _fit_window(list(zip(scales, channels, strict=False)), margin=0.1 if task else 0),
        "value_range": [_summarise(channel) for channel in channels] or None,
    }
    if all(_is_numpy_file(case.scan) for case in cohort.splits["train"]):
        fitted["axes"] = AS_STORED
    if task is None:  # A segmentation always stacks the acquired slices.
        fitted["slice_axis"] = ACQUIRED if len(planes) > 1 else "xyz"[next(iter(planes), 2) or 0]
    return fitted


def _is_numpy_file(scan: object) -> bool:
    path = scan.path if isinstance(scan, Scan) else scan
    return isinstance(path, Path) and path.suffix.lower() in (".npy", ".npz")


def _examine(sample: Sample, needed: Sequence[tuple[float, float]] = ()) -> list[_Channel]:
    def of_scan() -> list[_Channel]:
        channels = channels_of(sample["image"])
        if all(values.is_constant for values in channels):
            return []
        return [_Channel(sample["id"], v.guess(), v.may_be_hu, _is_stretched(v), v.bulk) for v in channels]

    found = once(sample, "examined", of_scan, of=sample["image"])
    return [each._replace(needed=ends) for each, ends in zip(found, needed, strict=False)] or found


def _by_channel(scans: Sequence[Sequence[_Channel]]) -> list[Sequence[_Channel]]:
    """Of the scans with the usual number of channels."""
    usual = Counter(len(scan) for scan in scans if scan).most_common(1)
    return list(zip(*(scan for scan in scans if usual and len(scan) == usual[0][0]), strict=True))


def _is_stretched(values: Values) -> bool:
    """Whether the scan just reaches white, as when it was scaled by its own values and not by a window."""
    if (guess := values.guess()) not in RANGES:
        return False
    (least, greatest), top = values.extremes, RANGES[guess][1]
    clipped = float(np.mean(values.sample >= greatest))
    return least <= 0.2 * top and greatest >= 0.98 * top and clipped < 0.02


def _choose_intensity(scans: Sequence[_Channel], modality: str = "") -> str:
    is_normalised = all(np.abs(scan.bulk).max() <= SMALL for scan in scans)
    if modality in BY_MODALITY and not is_normalised:
        return BY_MODALITY[modality]
    examples = {scan.guess: scan.case for scan in scans}
    if "hu" in examples:
        if odd := next((scan for scan in scans if not scan.may_be_hu), None):
            raise InputError(
                f"The training scans are on different scales: {examples['hu']} holds {MEANINGS['hu']}, and "
                f"{odd.case} {MEANINGS[odd.guess]}. Convert them to one scale, or state --intensity: hu if "
                "all are in HU, or percentile to scale each by its own values."
            )
        return "hu"
    # Nothing is lost by stretching scans again, and the model then takes a scanner's own values too.
    is_stretched = np.mean([scan.is_stretched for scan in scans]) >= 0.75
    return scans[0].guess if len(examples) == 1 and not is_stretched else "percentile"


def _summarise(scans: Sequence[_Channel]) -> dict[str, Any]:
    """One channel's `value_range`, for `Values.resembles`."""
    lows, highs = zip(*(scan.bulk for scan in scans), strict=True)
    return {"scales": sorted({scan.guess for scan in scans}), "low": min(lows), "high": max(highs)}


def _needed_values(sample: Sample, task: Segmentation | None) -> list[tuple[float, float]]:
    """For each channel, the range of all that a classifier sees, or of the structures and what is around."""
    image: MetaTensor = sample["image"]
    if task is None:
        seen = CropToMaskd()(sample)["image"].as_tensor().numpy()
        return [tuple(np.percentile(thinned(values, SAMPLED_VOXELS), [0.01, 99.99])) for values in seen]
    classes = read_class_indices(image, Source.of(image, [0, 1, 2], in_mm=True), task, sample)
    if not (inside := (classes > 0) & (classes != UNLABELLED)).any():
        return []
    box = tuple(
        slice(max(ends.start - SURROUNDINGS, 0), ends.stop + SURROUNDINGS) for ends in bounding_box(inside)
    )
    classes, inside = classes[box], inside[box]
    around = ndimage.maximum_filter(inside, 2 * SURROUNDINGS + 1) & (classes == 0)
    needed, structures = [], classes[inside]
    for channel in image.as_tensor().numpy():
        values = channel[box][inside]
        ends = [np.percentile(values[structures == index], [0.5, 99.5]) for index in np.unique(structures)]
        # Not the rare neighbours, such as the lung beside a liver, which would flatten the rest.
        ends += [np.percentile(channel[box][around], [10, 90])] if around.any() else []
        needed.append((np.min(ends), np.max(ends)))
    return needed


def _fit_window(channels: Sequence[tuple[str, Sequence[_Channel]]], margin: float) -> list[int]:
    ends = [
        np.clip(np.subtract(scan.needed, WINDOWED[scale]), *(TISSUE if scan.may_be_hu else (-np.inf, np.inf)))
        for scale, scans in channels
        for scan in scans
        if scale in WINDOWED and scan.needed
    ]
    if not ends:
        return list(SOFT_TISSUE_WINDOW)
    low, high = np.min(ends), np.max(ends)
    room = max(margin * (high - low), (NARROWEST_WINDOW - (high - low)) / 2)
    return [int(np.floor(low - room)), int(np.ceil(high + room))]


CROP_SETTINGS = ("image_size", "slices", "batch_size", "features", "slice_step", "normalization")
WINDOW_STATISTICS = [128, 64]


@dataclass(frozen=True)
class Budget:
    """How much work a step may be.

    Attributes:
        voxels: In a batch.
        side: Of a crop, at most, in pixels.
        width: Channels at the network's first level.
        slices: In a batch, at most. Small cases gain more from further steps than from larger batches.
    """

    voxels: int
    side: int
    width: int
    slices: int


CPU_BUDGET = Budget(voxels=150_000, side=112, width=16, slices=64)
GPU_BUDGET = Budget(voxels=2_500_000, side=192, width=32, slices=256)
STRIDE = 16  # Sides are multiples of it, as most U-Nets need.
FEWEST_CROPS = 3
MOST_SLICES = 64
MOST_LEVELS = 6
SMALLEST_MAP = 5  # Pixels along a crop's side at the last level.
# Two structures keep an order if it holds in this share of the cases, and their centres are on average this
# part of the smaller one's spread apart. Both are low: a needless mirror costs more than a missed one.
MAJORITY = 2 / 3
LEAST_OFFSET = 0.25
SIDES = frozenset({"left", "right", "l", "r", "lt", "rt", "lv", "rv", "la", "ra"})
WORD = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+(?![a-z])\d*")  # With its digits, since L1 is a vertebra.


def fit_crops(cohort: Cohort, load: LoadScand, settings: Mapping[str, Any], budget: Budget) -> dict[str, Any]:
    """A value for each of `CROP_SETTINGS`, from a sample of the training split. Stated ones are kept.

    Args:
        cohort: The labelled cases.
        load: Reads one.
        settings: With `pixel_size` and `intensity` fitted.
        budget: `CPU_BUDGET` or `GPU_BUDGET`.
    """
    stated = {name: settings[name] for name in CROP_SETTINGS if settings[name] != "auto"}
    dims, pixel_size = settings["spatial_dims"], settings["pixel_size"]
    stacks = measure_stacks(cohort.splits["train"], load, cohort.task.options["unit"] != "px")
    # Where none can be read, reading them all says why.
    shapes = np.array([stack.shape for stack in stacks] or [[SMALLEST_MAP] * 3], float)
    spacings = np.array([stack.spacing for stack in stacks] or [[1.0] * 3])
    if pixel_size:
        shapes[:, :2] *= spacings[:, :2] / pixel_size
    else:  # Each slice is resized to the crop.
        typical = np.median(shapes[:, :2], axis=0)
        stated.setdefault("image_size", _in_strides(typical * min(WIDEST_SLICE / typical.max(), 1), STRIDE))
    spacings[:, :2] = pixel_size or 1
    # A window gives values a meaning, which each scan's own statistics would take away.
    is_fixed = {*np.ravel(settings["intensity"])} & {*WINDOWED, "by_file"}
    planned = plan_crops(shapes[:, :dims], spacings[:, :dims], budget, stated)
    return {"normalization": WINDOW_STATISTICS if is_fixed else "scan"} | planned | stated


def plan_crops(
    shapes: ArrayLike, spacings: ArrayLike, budget: Budget, stated: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Crops that cover the median case as far as `budget` allows, and a network to match.

    Args:
        shapes: Each case's rows and columns, and for volumes slices, as `ToStackd` leaves them.
        spacings: Each case's mm per voxel along those axes.
        budget: What a step may cost.
        stated: An `image_size` or `slices` that the rest must follow.
    """
    shape, steps, stated = np.median(np.asarray(shapes), axis=0), np.asarray(spacings, float), stated or {}
    is_volume, pixel_size = len(shape) == 3, float(np.median(steps[:, :2]))
    slice_step = float(f"{np.percentile(steps[:, -1], 25):.3g}")
    plane = np.minimum(shape[:2], budget.side)
    if "image_size" in stated:
        plane = np.array(per_axis("image_size", stated["image_size"], 2))
    elif is_volume:
        # Thin slices need many for their context: aim at a quarter of the crop's width in mm.
        wanted = min(shape[2], plane.min() * pixel_size / slice_step / 4)
        plane = plane * min(1, (budget.voxels / FEWEST_CROPS / plane.prod() / wanted) ** (1 / 3))
    levels = int(np.clip(math.log2(math.sqrt(plane.prod()) / SMALLEST_MAP) + 1, 2, MOST_LEVELS))
    size = plane.tolist() if "image_size" in stated else _in_strides(plane, max(2 ** (levels - 1), STRIDE))
    affordable = min(round(budget.voxels / FEWEST_CROPS / math.prod(size)), math.ceil(shape[-1] / 2))
    slices = stated.get("slices", int(np.clip(affordable, 1, MOST_SLICES))) if is_volume else 1
    return {
        "image_size": size,
        "slices": slices,
        "batch_size": max(min(budget.voxels // math.prod(size), budget.slices) // slices, FEWEST_CROPS),
        "features": [budget.width * 2 ** min(level, 3) for level in range(levels)],
        "slice_step": slice_step,
    }


def _in_strides(plane: np.ndarray, stride: int) -> list[int]:
    return [max(round(side / stride), 2) * stride for side in plane]


def find_mirror_axes(
    cases: Iterable[Stack], names: Sequence[str] = (), last_foreground: int = MAX_STRUCTURES
) -> tuple[int, ...]:
    """The axes along which the labels have no side, so that a mirrored case is as good as a real one.

    There are none if a structure's name says left or right. Otherwise an axis has a side if two structures
    keep their order along it from case to case, as a pair of kidneys does, or if the only structure keeps to
    one half of the scan.

    Args:
        cases: The training cases, as `CropSampler` takes them.
        names: Of the structures.
        last_foreground: The highest label that is a structure.
    """
    words = {word.lower() for name in names for word in WORD.findall(name)}
    if words & SIDES:
        return ()
    offsets, dims = defaultdict(list), 0
    for case in cases:
        dims, label = case[1].dim() - 1, as_stack(case)[1]
        points = structure_points(label, POINTS, last_foreground)
        found = {value: (at.mean(0), at.std(0) + 0.5) for value, at in points.items()}
        if len(found) == 1:
            found[0] = ((np.array(label.shape) - 1) / 2, np.array(label.shape))
        for (one, (centre, spread)), (other, (its_centre, its_spread)) in combinations(found.items(), 2):
            offsets[one, other].append((centre - its_centre) / np.minimum(spread, its_spread))
    has_side = np.zeros(3, bool)
    for pair in offsets.values():
        mean = np.mean(pair, axis=0)
        has_side |= (np.abs(mean) > LEAST_OFFSET) & (np.mean(pair * mean > 0, axis=0) > MAJORITY)
    return tuple(axis for axis in range(dims) if not has_side[axis])
