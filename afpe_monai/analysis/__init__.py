"""Metrics, statistics and reports, from arrays and files."""

from afpe_monai.analysis.comparison import compare
from afpe_monai.analysis.search import (
    Trial,
    best_ratios,
    ratio_against_box_shape,
    ratio_by_class,
    read_box_shapes,
    search_landscape,
)
from afpe_monai.analysis.similarity import encodings_at, similarity_maps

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
