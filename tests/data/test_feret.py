import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

from afpe_monai import InputError
from afpe_monai.data.feret import feret_diameters


def mask_of(*voxels):
    mask = np.zeros((12, 12, 12), bool)
    mask[tuple(np.transpose(voxels))] = True
    return mask


@pytest.mark.parametrize("angles", [(0, 0, 0), (20, 35, 70)])
@pytest.mark.parametrize(("edges", "sides"), [(False, (4.5, 4, 9)), (True, (5, 5, 12))])
def test_a_box_measures_its_shortest_side_and_its_diagonal(angles, edges, sides):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * [0.5, -1, 3]
    diameters = feret_diameters(np.ones((10, 5, 4), bool), affine, edges)
    assert diameters == pytest.approx((min(sides), np.linalg.norm(sides)))


def test_a_tetrahedron_is_narrowest_between_edges_not_across_a_face():
    tetrahedron = mask_of((0, 0, 0), (6, 6, 0), (6, 0, 6), (0, 6, 6))
    assert feret_diameters(tetrahedron, np.eye(4)) == pytest.approx((6, 6 * 2**0.5))


@pytest.mark.parametrize(
    ("voxels", "longest"),
    [([(3, 3, 3)], 0), ([(0, 0, 0), (1, 2, 2), (2, 4, 4)], 6), ([(0, 0, 0), (3, 0, 3), (0, 4, 0)], 34**0.5)],
)
def test_flat_shapes_have_no_width(voxels, longest):
    assert feret_diameters(mask_of(*voxels), np.eye(4)) == pytest.approx((0, longest))


def test_one_voxel_has_its_own_size_between_edges():
    assert feret_diameters(mask_of((3, 3, 3)), np.diag([2, 3, 6, 1]), edges=True) == pytest.approx((2, 7))


@given(st.integers(0, 2**31))
def test_diameters_equal_those_from_every_pair_of_voxels(seed):
    random = np.random.default_rng(seed)
    mask, affine = random.random((5, 6, 7)) < 0.15, np.eye(4)
    affine[:3, :3] += random.uniform(-0.3, 0.3, (3, 3))
    points = np.argwhere(mask) @ affine[:3, :3].T
    differences = [a - b for a, b in itertools.permutations(points, 2)]
    expected = -ConvexHull(differences).equations[:, 3].max(), pdist(points).max()
    assert feret_diameters(mask, affine) == pytest.approx(expected)


def test_a_mask_may_hold_floats_but_not_nothing():
    assert feret_diameters(np.full((2, 4, 5), 2.0), np.eye(4)) == pytest.approx((1, 26**0.5))
    with pytest.raises(InputError, match="a marked voxel"):
        feret_diameters(np.zeros((2, 4, 5)), np.eye(4))
