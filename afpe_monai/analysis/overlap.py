"""How well one label map matches another."""

import math
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from monai.metrics import compute_dice, compute_hausdorff_distance, compute_surface_dice
from scipy import ndimage

from afpe_monai.data.masks import bounding_box
from afpe_monai.tasks.segmentation import CASE_METRICS, UNLABELLED

Box = tuple[slice, ...]


def compare_labels(
    predicted: np.ndarray,
    true: np.ndarray,
    structures: int,
    spacing: Sequence[float],
    tolerance: float | None,
) -> dict[str, np.ndarray]:
    """Each of `CASE_METRICS` for each structure. Without a `tolerance`, only Dice.

    A structure that only one of the two has gets the worst score, so that neither a miss nor a false one
    goes unpunished. One that neither has gets NaN.
    """
    scores = {name: np.full(structures, np.nan) for name in CASE_METRICS[: 1 if tolerance is None else None]}
    worst = {"dice": 0, "surfacedice": 0, "hd95": math.hypot(*np.multiply(true.shape, spacing))}
    for place, box in _joint_boxes(predicted, true, structures):
        ours, theirs = (torch.from_numpy(labels[box] == place)[None, None] for labels in (predicted, true))
        found = (
            _compare_masks(ours, theirs, list(spacing), tolerance) if ours.any() and theirs.any() else worst
        )
        for name, values in scores.items():
            values[place - 1] = found[name]
    return scores


def _compare_masks(
    predicted: torch.Tensor, true: torch.Tensor, spacing: list[float], tolerance: float | None
) -> dict[str, float]:
    scores = {"dice": compute_dice(predicted, true)}
    if tolerance is not None:
        # MONAI ignores an affine, so it is given the spacing. It also calls its own deprecated arguments.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            scores["surfacedice"] = compute_surface_dice(predicted, true, [tolerance], True, spacing=spacing)
            scores["hd95"] = compute_hausdorff_distance(predicted, true, True, percentile=95, spacing=spacing)
    return {name: value.item() for name, value in scores.items()}


def _joint_boxes(first: np.ndarray, second: np.ndarray, structures: int) -> Iterator[tuple[int, Box]]:
    boxes = zip(*(ndimage.find_objects(labels, structures) for labels in (first, second)), strict=True)
    for place, pair in enumerate(boxes, start=1):
        if found := list(filter(None, pair)):
            axes = zip(*found, strict=True)
            yield place, tuple(slice(min(p.start for p in axis), max(p.stop for p in axis)) for axis in axes)


def keep_largest_pieces(labels: np.ndarray, places: Sequence[int]) -> np.ndarray:
    """A copy in which each of these structures has only its largest piece. Touching corners join pieces."""
    kept = labels.copy()
    marked = kept[bounding_box(kept)] if kept.any() else kept
    boxes = ndimage.find_objects(marked, max(places, default=1))
    for place in places:
        if box := boxes[place - 1]:
            pieces, count = ndimage.label(marked[box] == place, np.ones([3] * labels.ndim))
            if count > 1:
                largest = np.bincount(pieces[pieces > 0]).argmax()
                marked[box][(pieces > 0) & (pieces != largest)] = 0
    return kept


def count_labels(labels: np.ndarray, structures: int) -> np.ndarray:
    """The voxels of each structure. Row by row, since NumPy widens what it counts to 64 bits."""
    return np.sum([np.bincount(row.ravel(), minlength=UNLABELLED + 1) for row in labels], axis=0)[
        1 : structures + 1
    ]
