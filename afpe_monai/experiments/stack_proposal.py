"""From the measurements of scans with label maps to the recipe that segments them."""

import math
from collections.abc import Sequence

import numpy as np

from afpe_monai.data.preprocessing import WIDEST_SLICE, decide_pixel_size
from afpe_monai.data.source_grid import Source
from afpe_monai.experiments.proposal import Proposal

STRIDE = 16  # AFPEUNet's. UNETR takes only multiples of it.
CROP_MM = 40
CROP_SLICES = (3, 8)  # For the same time, more scans in a batch teach more than deeper crops do.
CROP_VOXELS = 100_000
WIDEST_CROP = 128
STEPS = 7000
VALIDATIONS = 15


def propose_crops(proposal: Proposal, stacks: Sequence[Source]) -> None:
    """Choose the resolution, the training crop and the scales for volumes."""
    pixel = proposal.choose("pixel_size", *decide_pixel_size(stacks))
    extent = np.median([np.multiply(stack.shape, stack.spacing) for stack in stacks], axis=0)
    step = float(np.median([stack.spacing[2] for stack in stacks]))
    depth = min(np.clip(round(CROP_MM / step), *CROP_SLICES), math.ceil(extent[2] / step))
    why = f"{CROP_SLICES[0]} to {CROP_SLICES[1]} that span about {CROP_MM} mm; none is resampled"
    depth = proposal.choose("slices", int(depth), why)
    side = min(WIDEST_CROP, math.sqrt(CROP_VOXELS / depth), extent[:2].min() / (pixel or 1))
    side = proposal.choose("image_size", _in_strides(side), f"a crop has at most {CROP_VOXELS:,} voxels")
    within, across = np.mean(side) * (pixel or 1) / 4, depth * step / 2
    why = "a quarter of a crop within the slices, and half of it across them"
    proposal.choose("scales", f"{within:.3g} mm, {within:.3g} mm, {across:.3g} mm", why)


def propose_pictures(proposal: Proposal, sizes: np.ndarray) -> None:
    typical = np.median(sizes, axis=0)
    size = [_in_strides(side) for side in typical * min(WIDEST_SLICE / typical.max(), 1)]
    proposal.choose("image_size", size, f"as in the files, up to {WIDEST_SLICE}, in steps of {STRIDE}")


def propose_length(proposal: Proposal, cases: int, batch_size: int) -> None:
    steps = math.ceil(cases / batch_size)
    epochs = max(round(STEPS / steps), 1)
    epochs = proposal.choose(
        "epochs", epochs, f"{epochs * steps:,} steps in all; the best validation is kept"
    )
    proposal.settings["val_interval"] = proposal.stated.get("val_interval", math.ceil(epochs / VALIDATIONS))


def _in_strides(side: float) -> int:
    return max(int(side // STRIDE), 2) * STRIDE
