"""Measuring label maps: their overlap and border distances, and the sizes that predictions.csv gets."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from monai.metrics.utils import get_code_to_measure_table
from scipy import ndimage, spatial

from afpe_monai.analysis.predictions import Predictions
from afpe_monai.data.geometry import Source
from afpe_monai.data.masks import Box, bounding_box, union
from afpe_monai.tasks import Segmentation
from afpe_monai.tasks.segmentation import CASE_METRICS, LESION_COUNTS, UNLABELLED

ROUNDING = 1e-6  # Relative. A header holds its spacing in float32.


def compare_labels(
    predicted: np.ndarray,
    true: np.ndarray,
    structures: int,
    spacing: Sequence[float],
    tolerance: float | None,
) -> dict[str, np.ndarray]:
    """Each of `CASE_METRICS` for each structure. Without a `tolerance`, only Dice.

    Surface Dice and HD95 weigh each piece of a border by its area, as in Nikolov et al. (2021). Voxels that
    are `UNLABELLED` in `true` count in neither map, and their edge is no border.

    A structure that only one of the two has gets the worst score, so that neither a miss nor a false one
    goes unpunished. One that neither has gets NaN.
    """
    scores = {name: np.full(structures, np.nan) for name in CASE_METRICS[: 1 if tolerance is None else None]}
    worst = {"dice": 0, "surfacedice": 0, "hd95": math.hypot(*np.multiply(true.shape, spacing))}
    for index, box in _joint_boxes(predicted, true, structures):
        labelled = true[box] != UNLABELLED
        ours, theirs = (predicted[box] == index) & labelled, true[box] == index
        sizes = np.count_nonzero(ours), np.count_nonzero(theirs)
        found = worst if any(sizes) else {}
        if all(sizes):
            found = {"dice": 2 * np.count_nonzero(ours & theirs) / sum(sizes)}
            if tolerance is not None:
                found |= _compare_borders(ours, theirs, labelled, tuple(map(float, spacing)), tolerance)
        for name, values in scores.items():
            values[index - 1] = found.get(name, np.nan)
    return scores


def count_lesions(predicted: np.ndarray, true: np.ndarray, structures: int) -> dict[str, np.ndarray]:
    """Each structure's connected components: true ones that are touched or not, and predicted ones apart."""
    counts = np.zeros((len(LESION_COUNTS), structures))
    for index, box in _joint_boxes(predicted, true, structures):
        masks = (predicted[box] == index) & (true[box] != UNLABELLED), true[box] == index
        (ours, claimed), (theirs, present) = (ndimage.label(each, np.ones([3] * true.ndim)) for each in masks)
        right, found = (len(np.unique(each[masks[0] & masks[1]])) for each in (ours, theirs))
        counts[:, index - 1] = found, present - found, claimed - right
    return dict(zip(LESION_COUNTS, counts, strict=True))


def worst_slices(predicted: np.ndarray, true: np.ndarray, structures: int) -> np.ndarray:
    """For each structure, the slice in which most of its pixels are missed or false."""
    wrong = np.zeros((true.shape[-1], UNLABELLED + 1), int)
    for counts, ours, theirs in zip(
        wrong, np.moveaxis(predicted, -1, 0), np.moveaxis(true, -1, 0), strict=True
    ):
        differs = (ours != theirs) & (theirs != UNLABELLED)
        counts[:] = np.bincount(np.append(ours[differs], theirs[differs]), minlength=len(counts))
    return wrong.argmax(axis=0)[1 : structures + 1]


def _compare_borders(
    ours: np.ndarray, theirs: np.ndarray, labelled: np.ndarray, spacing: tuple[float, ...], tolerance: float
) -> dict[str, float]:
    """Empty if a mask has no border among the labelled voxels."""
    masks, labelled = [np.pad(ours, 1), np.pad(theirs, 1)], np.pad(labelled, 1, mode="edge")
    if not labelled.all():
        # An unlabelled voxel follows its nearest labelled one, so that a mask does not end there.
        nearest = ndimage.distance_transform_edt(
            ~labelled, spacing, return_distances=False, return_indices=True
        )
        masks = [mask[tuple(nearest)] for mask in masks]
    points, areas = zip(*(_border(mask, labelled, spacing) for mask in masks), strict=True)
    if not all(own.any() for own in areas):
        return {}
    distances = [spatial.KDTree(other, leafsize=32).query(own)[0] for own, other in (points, points[::-1])]
    is_close = np.concatenate(distances) <= tolerance * (1 + ROUNDING)
    return {
        "surfacedice": float(np.average(is_close, weights=np.concatenate(areas))),
        "hd95": max(
            float(np.percentile(own, 95, weights=area, method="inverted_cdf"))
            for own, area in zip(distances, areas, strict=True)
        ),
    }


def _border(
    mask: np.ndarray, labelled: np.ndarray, spacing: tuple[float, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The voxel corners on a mask's border, and the labelled area at each, by marching cubes."""
    area_of_code, bits = _area_table(spacing)
    corners = [
        tuple(slice(step, step + size - 1) for step, size in zip(corner, mask.shape, strict=True))
        for corner in np.ndindex(bits.shape)
    ]
    codes: Any = sum(mask[corner] * bit for corner, bit in zip(corners, bits.flat, strict=True))
    on_border = np.nonzero((codes != 0) & (codes != len(area_of_code) - 1))
    known = np.mean([labelled[corner][on_border] for corner in corners], axis=0)
    return np.transpose(on_border) * spacing, area_of_code[codes[on_border]] * known


@lru_cache(maxsize=16)
def _area_table(spacing: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The area for each pattern of the voxels around a corner, and the bit that each voxel sets in it."""
    areas, bits = get_code_to_measure_table(spacing)
    return areas.numpy().astype(float), bits[0, 0].numpy().astype(np.uint8)


def _joint_boxes(first: np.ndarray, second: np.ndarray, structures: int) -> Iterator[tuple[int, Box]]:
    """Each structure's box in both maps, with a margin of one voxel."""
    boxes = zip(*(ndimage.find_objects(labels, structures) for labels in (first, second)), strict=True)
    for index, pair in enumerate(boxes, start=1):
        if found := list(filter(None, pair)):
            yield index, tuple(slice(max(part.start - 1, 0), part.stop + 1) for part in union(found))


def keep_largest_components(labels: np.ndarray, classes: Sequence[int]) -> np.ndarray:
    """A copy in which each of `classes` has only its largest connected component. Corners connect."""
    kept = labels.copy()
    foreground = kept[bounding_box(kept)] if kept.any() else kept
    boxes = ndimage.find_objects(foreground, max(classes, default=1))
    for index in classes:
        if box := boxes[index - 1]:
            components, count = ndimage.label(foreground[box] == index, np.ones([3] * labels.ndim))
            if count > 1:
                largest = np.bincount(components[components > 0]).argmax()
                foreground[box][(components > 0) & (components != largest)] = 0
    return kept


def count_labels(labels: np.ndarray, structures: int) -> np.ndarray:
    """The voxels of each structure. Row by row, since NumPy widens what it counts to 64 bits."""
    counts = np.sum([np.bincount(row.ravel(), minlength=UNLABELLED + 1) for row in labels], axis=0)
    return counts[1 : structures + 1]


class Reading(NamedTuple):
    """A case's values by column, and what a reader must know of them.

    Attributes:
        write: Saves further files, given the path of the label map without its suffix.
    """

    values: dict[str, float]
    note: str = ""
    write: Callable[[Path], None] | None = None


class Seen(NamedTuple):
    """The first stack that the network got, and the share of the structures' voxels that it is sure of."""

    image: np.ndarray
    certainty: float = 1.0


class Readout:
    """The size of each structure; in a video, its mean over the frames."""

    needs_certainty = False

    def read(self, task: Segmentation, labels: np.ndarray, source: Source, seen: Seen) -> Reading:
        """`labels` are `(times, *source.shape)`."""
        return Reading(dict(zip(task.columns, measure_sizes(task, labels[0], source).tolist(), strict=True)))

    def summarize(self, task: Segmentation, stack: np.ndarray, source: Source) -> float:
        """In an evaluation, what `derive` needs of one predicted or true label map."""
        return np.nan

    def derive(self, cases: Predictions, summaries: np.ndarray) -> Mapping[str, Predictions]:
        """Further predictions to evaluate, from each case's predicted and true summary, `(cases, 2)`."""
        return {}


def measure_sizes(task: Segmentation, stack: np.ndarray, source: Source) -> np.ndarray:
    frames = 1 if source.is_volume else stack.shape[2]
    return count_labels(stack, len(task.outputs)) * source.voxel_size / frames
