import math

import numpy as np
import pytest
import surface_distance
from scipy import ndimage

from afpe_monai.analysis.label_maps import (
    compare_labels,
    count_lesions,
    keep_largest_components,
    worst_slices,
)
from afpe_monai.tasks.segmentation import UNLABELLED


def plain(structures):
    return tuple((index + 1,) for index in range(structures))


def box(first_slice, label=1):
    labels = np.zeros((20, 20, 12), np.uint8)
    labels[4:16, 4:16, first_slice : first_slice + 6] = label
    return labels


def test_a_shift_of_two_thick_slices_is_measured_in_mm():
    scores = compare_labels(box(2), box(4), plain(1), (1, 1, 5), tolerance=10.1)
    assert {name: value[0] for name, value in scores.items()} == pytest.approx(
        {"dice": 4 / 6, "hd95": 10, "surfacedice": 1}
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("spacing", [(0.7, 1.3), (1, 1, 1), (0.7, 1.3, 4.1), (5, 0.8, 1.1)])
def test_the_scores_are_those_of_nikolovs_own_code(spacing):
    noise = ndimage.gaussian_filter(
        np.random.default_rng(0).normal(size=(2, 40, 30, 14)[: len(spacing) + 1]),
        (0.6, 2, 2, 1)[: len(spacing) + 1],
    )
    predicted, true = np.digitize(noise, np.quantile(noise, [0.6, 0.9])).astype(np.uint8)
    scores = compare_labels(predicted, true, plain(2), spacing, tolerance=2)
    for place in (1, 2):
        pair = true == place, predicted == place
        distances = surface_distance.compute_surface_distances(*pair, spacing)
        assert {name: values[place - 1] for name, values in scores.items()} == pytest.approx(
            {
                "dice": surface_distance.compute_dice_coefficient(*pair),
                "surfacedice": surface_distance.compute_surface_dice_at_tolerance(distances, 2),
                "hd95": surface_distance.compute_robust_hausdorff(distances, 95),
            }
        )


def cylinder(radius, thickness):
    """90 mm long, with pixels of 0.5 mm."""
    disc = np.hypot(*np.mgrid[-45:45, -45:45] + 0.5) * 0.5 < radius
    return np.uint8(disc[..., None] * np.pad(np.ones(90 // thickness), 3))


@pytest.mark.parametrize("thickness", [1, 10])
def test_surface_dice_goes_by_area_at_any_slice_thickness(thickness):
    # Within 2 mm lie the inner cylinder's ends, the outer one's up to a radius of 18, and 2 mm of inner wall.
    close = 2 * (16**2 + 18**2) + 2 * 2 * 16 * 2
    whole = 2 * (16**2 + 20**2) + 2 * (16 + 20) * 90
    scores = compare_labels(
        cylinder(16, thickness), cylinder(20, thickness), plain(1), (0.5, 0.5, thickness), 2
    )
    assert scores["surfacedice"][0] == pytest.approx(close / whole, abs=0.025)
    assert scores["hd95"][0] == pytest.approx(4, abs=0.3)


@pytest.mark.parametrize("thickness", [1, 10])
def test_the_edge_of_unlabelled_slices_is_no_border(thickness):
    true = cylinder(20, thickness)
    true[..., np.arange(true.shape[2]) % 3 != 1] = UNLABELLED
    scores = compare_labels(cylinder(16, thickness), true, plain(1), (0.5, 0.5, thickness), 2)
    # Only the walls are labelled, and they lie 4 mm apart.
    assert (scores["surfacedice"][0], scores["hd95"][0]) == (0, pytest.approx(4, abs=0.3))
    assert scores["dice"][0] == pytest.approx(2 * 16**2 / (16**2 + 20**2), abs=0.005)


def test_the_edge_of_an_unlabelled_half_is_no_border_and_what_lies_in_it_does_not_count():
    predicted, true = cylinder(16, 10)[..., 5], cylinder(20, 10)[..., 5]
    true[45:], predicted[80:, :5] = UNLABELLED, 2
    scores = compare_labels(predicted, true, plain(2), (0.5, 0.5), 2)
    np.testing.assert_array_equal(scores["surfacedice"], [0, np.nan])


def test_a_missed_or_false_structure_gets_the_worst_score_and_an_absent_one_none():
    scores = compare_labels(box(2, label=2), box(2, label=1), plain(3), (1, 1, 5), tolerance=2)
    diagonal = math.sqrt(20**2 + 20**2 + 60**2)
    np.testing.assert_allclose(scores["dice"], [0, 0, np.nan])
    np.testing.assert_allclose(scores["hd95"], [diagonal, diagonal, np.nan])


def test_only_the_named_structures_lose_their_smaller_pieces():
    labels = box(2)
    labels[0, 0, 0], labels[19, 19, 11], labels[19, 0, 0] = 1, 2, 2
    kept = keep_largest_components(labels, [1])
    assert np.argwhere(kept != labels).tolist() == [[0, 0, 0]]


def test_lesions_are_found_missed_or_false():
    true = np.array([[1, 1, 1, 0, 1, 0, 0, 0, 1, 0, 255, 0, 2]], np.uint8)
    ours = np.array([[1, 0, 1, 0, 0, 0, 1, 0, 2, 0, 1, 0, 2]], np.uint8)
    counts = {name: values.tolist() for name, values in count_lesions(ours, true, plain(3)).items()}
    assert counts == {"found": [1, 1, 0], "missed": [2, 0, 0], "false": [1, 1, 0]}


def test_a_structures_worst_slice_has_most_of_its_errors():
    true = np.array([[[1, 1, 255], [1, 1, 255], [2, 0, 255]]], np.uint8)
    ours = np.array([[[1, 0, 1], [0, 0, 1], [0, 0, 1]]], np.uint8)
    assert worst_slices(ours, true, plain(2)).tolist() == [1, 0]
