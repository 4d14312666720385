import copy
import pickle

import pytest
import torch

from afpe_monai import FeretMLP
from afpe_monai.encodings import ENCODINGS


def test_has_the_papers_size():
    assert sum(weight.numel() for weight in FeretMLP(num_classes=1).parameters()) == 132_353


@pytest.mark.parametrize("options", [{"encoding": name} for name in ENCODINGS] + [{"learn_scales": True}])
def test_winning_points_give_the_plain_outputs_and_gradients(options):
    torch.manual_seed(0)
    fast = FeretMLP(encoding_dim=24, hidden_size=16, **options).double()
    plain = copy.deepcopy(fast)
    points = 64 * torch.rand(3, 3, 100, dtype=torch.float64)

    features = plain.positions.encoding(points.mT / (1 if options.get("encoding") == "spe" else 64))
    expected = plain.head(plain.linear2(plain.linear1(features).relu()).relu().max(dim=1).values)
    actual = fast(points)

    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.jit.script(fast)(points), expected)
    torch.testing.assert_close(pickle.loads(pickle.dumps(fast)).eval()(points), expected)
    expected.square().sum().backward()
    actual.square().sum().backward()
    for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
        assert ours.grad is not None
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_order_and_repeats_do_not_matter():
    network, points = FeretMLP(rescale=True).eval(), 30 * torch.rand(1, 3, 20)
    torch.testing.assert_close(network(torch.cat([points.flip(2), points[..., :7]], dim=2)), network(points))


def test_rescaled_outputs_follow_the_size_and_ignore_the_place():
    network, points = FeretMLP(rescale=True).eval(), 30 * torch.rand(1, 3, 20)
    torch.testing.assert_close(network(3 * points + 50), 3 * network(points), atol=1e-4, rtol=1e-4)
    assert network(torch.ones(1, 3, 1)).tolist() == [[0, 0]]


def test_point_features_are_read_and_scale_with_the_shape():
    network, points = FeretMLP(point_features=1, rescale=True).eval(), 20 * torch.rand(2, 4, 30)
    torch.testing.assert_close(torch.jit.script(network)(2 * points), 2 * network(points))
    assert not torch.allclose(network(points + torch.tensor([[0], [0], [0], [5]])), network(points))
