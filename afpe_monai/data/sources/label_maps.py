"""Where a folder lists its label maps, and the loader of a segmentation."""

from functools import partial

from afpe_monai.data.cohorts import load_cohort
from afpe_monai.data.sources.registry import LISTS

__all__ = ["LISTS", "load_label_maps"]

load_label_maps = partial(load_cohort, "volume", segment=True)
