import math

import numpy as np
import pytest

from afpe_monai.analysis.overlap import compare_labels, keep_largest_pieces


def box(first_slice, label=1):
    labels = np.zeros((20, 20, 12), np.uint8)
    labels[4:16, 4:16, first_slice : first_slice + 6] = label
    return labels


def test_a_shift_of_two_thick_slices_is_measured_in_mm():
    scores = compare_labels(box(2), box(4), 1, (1, 1, 5), tolerance=10.1)
    assert {name: value[0] for name, value in scores.items()} == pytest.approx(
        {"dice": 4 / 6, "hd95": 10, "surfacedice": 1}
    )
    assert compare_labels(box(2), box(4), 1, (1, 1, 5), tolerance=2)["surfacedice"][0] < 0.6


def test_a_missed_or_false_structure_gets_the_worst_score_and_an_absent_one_none():
    scores = compare_labels(box(2, label=2), box(2, label=1), 3, (1, 1, 5), tolerance=2)
    diagonal = math.sqrt(20**2 + 20**2 + 60**2)
    np.testing.assert_allclose(scores["dice"], [0, 0, np.nan])
    np.testing.assert_allclose(scores["hd95"], [diagonal, diagonal, np.nan])


def test_only_the_named_structures_lose_their_smaller_pieces():
    labels = box(2)
    labels[0, 0, 0], labels[19, 19, 11], labels[19, 0, 0] = 1, 2, 2
    kept = keep_largest_pieces(labels, [1])
    assert np.argwhere(kept != labels).tolist() == [[0, 0, 0]]
