"""Moved to `preprocessing`."""

from afpe_monai.data.preprocessing import WIDEST_SLICE, decide_pixel_size, measure_stacks

__all__ = ["WIDEST_SLICE", "decide_pixel_size", "measure_stacks"]
