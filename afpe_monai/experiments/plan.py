"""`afpe-monai plan`: measure a data set, and propose coordinates, a patch size and starting scales."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from monai.bundle import ConfigParser
from monai.transforms import Compose
from tqdm import tqdm

from afpe_monai.data.cases import Case
from afpe_monai.data.dataset import Preprocessor
from afpe_monai.data.transforms import FitSized
from afpe_monai.encodings.scales import THICK_SLICE_BASE, correlation_length
from afpe_monai.errors import InputError, unknown_name, unwrapped
from afpe_monai.files import read_json, write_json
from afpe_monai.networks.patches import patch_grid
from afpe_monai.workflow.bundle import Bundle, bundle_command, shipped_bundles
from afpe_monai.workflow.settings import check_values

MAX_CASES = 200
DATA_SETTINGS = ("dataset_dir", "manifest")
PROPOSED = ("encoding", "coordinates", "scales")
# Cases whose fields of view differ by more than this no longer agree on what "0 to 1" means.
MIXED_EXTENT = 1.1
AXES = {"radiograph": ("row", "column"), "volume": ("x", "y", "z"), "video": ("row", "column")}


@dataclass(frozen=True)
class Measurements:
    """Voxel counts and spacings `(cases, spatial axes)`, as the files hold them."""

    size: np.ndarray
    spacing: np.ndarray
    has_spacing: np.ndarray

    @property
    def extent(self) -> np.ndarray:
        return self.size * self.spacing


def plan(bundle: str, output: Path, **settings: Any) -> str:
    """Write the proposal to `output` as a config overlay, and return the measurements and reasons."""
    source = Bundle.find(bundle)
    config = read_json(source.config("train"))
    kind = config["cohort"]["kind"]
    if kind not in AXES:
        raise InputError(f"{source.name} reads points in mm, and has no patch size to plan.")
    if not settings.get("dataset_dir") and not settings.get("manifest"):
        raise InputError("Name the data to measure: give --dataset_dir or --manifest.")
    if output.exists():
        raise InputError(f"{output} already exists. Choose another --output.")
    _check_settings(settings, config)
    paths = {name: Path(settings[name]) for name in DATA_SETTINGS if settings.get(name)}
    # A trained bundle may have any encoding, but the plan starts from the shipped AFPE.
    shipped = read_json(shipped_bundles().get(source.name, source).config("train"))
    start = {name: shipped[name] for name in PROPOSED}
    parser = ConfigParser(config | start | {"learn_scales": False})
    parser.update(settings | paths)
    with unwrapped():
        cohort, reading, network, image_size = map(
            parser.get_parsed_content, ("cohort", "reading", "network_def", "image_size")
        )
    before_resizing = reading[: [type(step) for step in reading].index(FitSized)]
    measured = measure(cohort.splits["train"], Compose(before_resizing), len(AXES[kind]))
    overlay, reasons = propose(measured, image_size, network.patch_size[-len(AXES[kind]) :], kind == "volume")
    if kind == "video":
        reasons.append(_add_time(overlay, parser, network.patch_size[0]))
    kept = {name: value for name, value in settings.items() if name not in DATA_SETTINGS}
    if config["encoding"] != start["encoding"]:
        kept["encoding"] = start["encoding"]
    write_json(output, kept | overlay)
    data = [word for name, path in paths.items() for word in (f"--{name}", str(path))]
    command = bundle_command(
        "training", [source.config("train"), output], "--output_dir", f"runs/{output.stem}", *data
    )
    lines = [*_describe(measured, AXES[kind], cohort.name), "", *reasons, ""]
    return "\n".join([*lines, f"Wrote {output}. To train with it:", f"  {command}"])


def _check_settings(settings: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    for name in settings:
        if name in PROPOSED:
            raise InputError(f"plan chooses {name} itself. Leave it out.")
        if name == "finetune_from":
            raise InputError("Trained weights fix all that plan would choose. Fine-tune without a plan.")
        if name.partition("#")[0] not in config:
            raise unknown_name("setting", name, [key for key in config if not isinstance(config[key], dict)])
    check_values(settings)


def measure(cases: Sequence[Case], load: Compose, axes: int) -> Measurements:
    if not cases:
        raise InputError("The data set has no training cases to measure.")
    rows = []
    for case in tqdm(cases[:: math.ceil(len(cases) / MAX_CASES)], "Measuring", leave=False, disable=None):
        image = Preprocessor(load)(case)["image"]
        spacing = image.affine[:3, : image.dim() - 1].norm(dim=0).tolist()
        rows.append((image.shape[-axes:], spacing[-axes:], image.meta["has_spacing"]))
    return Measurements(*map(np.array, zip(*rows, strict=True)))


def propose(
    measured: Measurements, image_size: int, patch_size: Sequence[int], keeps_grid: bool
) -> tuple[dict[str, Any], list[str]]:
    """An overlay, and one reason for each of its settings.

    Args:
        image_size: The most voxels along an axis that the network gets.
        patch_size: The bundle's own patch, whose longest side is kept.
        keeps_grid: Whether axes that are shorter than `image_size` stay so, as those of volumes do.
    """
    known = bool(measured.has_spacing.all())
    extent = np.median(measured.extent if known else measured.size, axis=0)
    low, high = np.percentile(measured.extent, [10, 90], axis=0)
    physical = known and bool((high / low > MIXED_EXTENT).any())
    if physical:
        why = (
            f"fields of view differ by up to {(high / low).max():.1f}×, so only mm mean the same in each case"
        )
    else:
        why = "all cases have about the same field of view" if known else "some cases state no spacing"
    overlay: dict[str, Any] = {"coordinates": "physical" if physical else "normalized"}
    reasons = [f"coordinates {overlay['coordinates']}: {why}."]

    grid = np.full(len(extent), image_size)
    if keeps_grid:
        kept = slice(None) if physical else slice(-1, None)
        grid[kept] = np.minimum(np.median(measured.size, axis=0), image_size)[kept]
    voxel = extent / grid
    side = max(patch_size) * voxel.min()
    overlay["patch_size"] = np.clip(np.round(side / voxel), 1, grid).astype(int).tolist()
    tokens = math.prod(patch_grid(grid.tolist(), overlay["patch_size"]))
    reasons.append(
        f"patch_size {overlay['patch_size']}: about {side:.3g} {'mm' if known else 'source pixels'} along "
        f"every axis, which gives a typical case {tokens} patches."
    )

    length = correlation_length(THICK_SLICE_BASE) * float(np.exp(np.log(extent).mean()))
    scales = [float(f"{correlation_length(length / each):.3g}") for each in extent]
    overlay["scales"] = f"{length:.3g} mm" if physical else scales
    if not physical:
        overlay["tied_axes"] = []  # the scales of the bundle's tied axes may now differ
    reasons.append(
        f"scales {overlay['scales']}: one correlation length on all spatial axes, a third of the typical "
        f"extent, as the paper's scale of {THICK_SLICE_BASE} gives on a cube."
    )
    return overlay, reasons


def _add_time(overlay: dict[str, Any], parser: ConfigParser, patch_frames: int) -> str:
    scale = parser.get_parsed_content("network_def").positions.encoding.scales[0].item()
    seconds = (parser["frames"] - patch_frames) * parser["stride"] / (parser["frame_rate"] or 50)
    length = f"{correlation_length(scale) * seconds:.2g} s"
    overlay["patch_size"].insert(0, patch_frames)
    physical = overlay["coordinates"] == "physical"
    overlay["scales"] = (
        f"{length}, {overlay['scales']}" if physical else [round(scale, 3), *overlay["scales"]]
    )
    return f"time: as in the bundle, {patch_frames} frame(s) to a patch and a correlation length of {length}."


def _describe(measured: Measurements, axes: Sequence[str], name: str) -> list[str]:
    quantities = {"voxels": measured.size}
    if measured.has_spacing.all():
        quantities |= {"spacing, mm": measured.spacing, "extent, mm": measured.extent}
    lines = [f"{len(measured.size)} training cases of {name}: median (10th to 90th percentile)"]
    for quantity, values in quantities.items():
        spreads = zip(axes, *np.percentile(values, [50, 10, 90], axis=0), strict=True)
        lines.append(
            f"  {quantity:12}" + "  ".join("{} {:.4g} ({:.4g} to {:.4g})".format(*s) for s in spreads)
        )
    return lines
