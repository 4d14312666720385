"""Deciding once, from the training data, how fine a segmentation network sees its slices."""

import logging
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.dataset import Preprocessor
from afpe_monai.data.intensity import some_scans
from afpe_monai.data.source_grid import Source, stack_order
from afpe_monai.data.transforms.loading import LoadScand
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)

WIDEST_SLICE = 256


def choose_pixel_size(
    pixel_size: float | str | None, cohort: Cohort, spacing: float | Sequence[float] | None = None
) -> float | None:
    """`pixel_size` as stated, with `auto` replaced by what suits a sample of the training split."""
    if not isinstance(pixel_size, str):
        return pixel_size
    if cohort.task.options["unit"] == "px":
        return None
    decision, reason = decide_pixel_size(measure_stacks(cohort.splits["train"], spacing))
    logger.info("Pixel size: %s mm, %s.", decision, reason)
    return decision


def measure_stacks(cases: Sequence[Case], spacing: float | Sequence[float] | None) -> list[Source]:
    sources = []
    for case in some_scans(cases):
        with suppress(InputError):  # It is reported when all cases are read.
            image = Preprocessor(LoadScand("volume", spacing, needs_spacing=True))(case)["image"]
            sources.append(Source.of(image, stack_order(image), in_mm=True))
    return sources


def decide_pixel_size(sources: Sequence[Source]) -> tuple[float, str]:
    if not sources:
        return 1.0, "since none of the sampled scans can be read"
    typical = np.median([min(source.spacing[:2]) for source in sources])
    extent = np.median([np.multiply(source.shape, source.spacing)[:2].max() for source in sources])
    if extent / typical <= WIDEST_SLICE:
        return float(f"{typical:.3g}"), f"the median of {len(sources)} sampled training scan(s)"
    return float(f"{extent / WIDEST_SLICE:.3g}"), f"which makes a typical slice {WIDEST_SLICE} pixels wide"
