"""Metrics, statistics and reports, from arrays and files."""

from afpe_monai.analysis.comparison import compare
from afpe_monai.analysis.plots import encodings_at, similarity_maps
from afpe_monai.analysis.search import (
    Trial,
    best_ratios,
    ratio_against_box_shape,
    ratio_by_class,
    read_box_shapes,
    search_landscape,
)

__all__ = [
    "Trial",
    "best_ratios",
    "compare",
    "encodings_at",
    "ratio_against_box_shape",
    "ratio_by_class",
    "read_box_shapes",
    "search_landscape",
    "similarity_maps",
]
