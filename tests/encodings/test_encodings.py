import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.networks.blocks.pos_embed_utils import (
    build_fourier_position_embedding,
    build_sincos_position_embedding,
)
from scipy.interpolate import RegularGridInterpolator

from afpe_monai import AFPE, IFPE, LFPE, SPE, InputError, LearnableEncoding, build_encoding
from afpe_monai.encodings import ENCODINGS

scale_lists = st.lists(st.floats(0.1, 3.0), min_size=1, max_size=4)
seeds = st.integers(0, 2**31)


def build(name, axes, dim=48, **options):
    return build_encoding(name, dim, axes, grid_size=[3] * axes, **options)


def points(count, axes, seed=0):
    return torch.rand(count, axes, generator=torch.Generator().manual_seed(seed))


@given(scale_lists, seeds)
def test_similarity_follows_the_closed_form(scales, seed):
    encoding = AFPE(dim=20_000, scales=scales, seed=seed)
    a, b = 0.4 * points(16, len(scales), seed), 0.4 * points(16, len(scales), seed + 1)
    similarity = (encoding(a) * encoding(b)).sum(-1) / 10_000
    expected = torch.exp(-2 * math.pi**2 * ((torch.tensor(scales) * (a - b)) ** 2).sum(-1))
    torch.testing.assert_close(similarity, expected, atol=0.04, rtol=0)


@given(scale_lists, seeds, st.floats(-2, 2))
def test_similarity_depends_only_on_the_offset(scales, seed, shift):
    encoding = AFPE(dim=64, scales=scales, seed=seed)
    p = points(8, len(scales), seed)
    here, there = encoding(p), encoding(p + shift)
    torch.testing.assert_close(here @ here.T, there @ there.T, atol=1e-3, rtol=0)
    torch.testing.assert_close(here.square().sum(-1), torch.full((8,), 32.0))


@given(scale_lists, seeds)
def test_a_scale_stretches_its_own_axis(scales, seed):
    p = points(8, len(scales), seed)
    stretched = IFPE(32, len(scales), seed=seed)(p * torch.tensor(scales))
    torch.testing.assert_close(AFPE(32, scales, seed=seed)(p), stretched, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("grid", "scales"), [((5, 7), [0.497, 1.125]), ((3, 4, 1), [0.5, 0.5, 2.0])])
def test_afpe_equals_monai_fourier_table(grid, scales):
    torch.manual_seed(11)
    expected = build_fourier_position_embedding(list(grid), 48, len(grid), scales)[0]
    torch.testing.assert_close(AFPE(48, scales, seed=11).on_grid(grid).flatten(0, -2), expected.data)


@pytest.mark.parametrize(("grid", "monai_order"), [((5, 7), [1, 0]), ((3, 4, 5), [1, 0, 2])])
def test_spe_equals_monai_sincos_table(grid, monai_order):
    expected = build_sincos_position_embedding(list(grid), 48, len(grid))[0]
    by_axis = SPE(48, len(grid)).on_grid(grid).reshape(-1, len(grid), 48 // len(grid))
    torch.testing.assert_close(by_axis[:, monai_order].flatten(1), expected.data)


def test_learnable_is_its_table_on_its_grid_and_linear_between():
    encoding = LearnableEncoding(600, (3, 5, 4))
    torch.testing.assert_close(encoding.on_grid((3, 5, 4)), encoding.table)
    assert encoding.table.std().item() == pytest.approx(0.02, rel=0.05)
    nodes = [np.linspace(0, 1, count) for count in (3, 5, 4)]
    p = points(20, 3)
    expected = RegularGridInterpolator(nodes, encoding.table.detach().numpy())(p.numpy())
    np.testing.assert_allclose(encoding(p).detach(), expected, atol=1e-6)


@pytest.mark.parametrize("axes", [1, 2, 3, 4])
@pytest.mark.parametrize("name", ENCODINGS)
def test_one_interface_for_grids_and_points(name, axes):
    encoding = build(name, axes, dim=50)
    p = points(6, axes)
    assert encoding.on_grid([2] * axes).shape == (*[2] * axes, 50)
    torch.testing.assert_close(encoding(p.reshape(2, 3, axes)).reshape(6, 50), encoding(p))
    torch.testing.assert_close(torch.jit.script(encoding)(p), encoding(p))
    assert bool(list(encoding.parameters())) == (name in ("lfpe", "learnable"))
    assert encoding(p).any() == (name != "none")


@pytest.mark.parametrize("name", ENCODINGS)
def test_the_seed_is_local_and_the_state_dict_holds_the_draw(name):
    before = torch.get_rng_state()
    first, second = build(name, 2, seed=1), build(name, 2, seed=2)
    assert torch.equal(torch.get_rng_state(), before)
    p = points(5, 2)
    assert torch.equal(first(p), second(p)) == (name in ("spe", "none"))
    second.load_state_dict(first.state_dict())
    assert torch.equal(first(p), second(p))


@pytest.mark.parametrize("name", ENCODINGS)
def test_autocast_changes_nothing(name):
    encoding, p = build(name, 3), 100 * points(9, 3)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        features = encoding(p)
    assert features.dtype == torch.float32
    assert torch.equal(features, encoding(p))


def test_lfpe_starts_standard_normal():
    assert LFPE(20_000, 2).frequencies.std().item() == pytest.approx(1, abs=0.03)


def test_learned_scales_recover_the_truth_and_keep_their_ties():
    p = points(200, 3) - 0.5
    target = AFPE(64, (0.3, 0.3, 0.9))(p)
    encoding = AFPE(64, (0.5, 0.5, 0.5), learn_scales=True, tied_axes=(0, 1))
    optimizer = torch.optim.Adam(encoding.parameters(), lr=0.03)
    for _ in range(200):
        optimizer.zero_grad()
        (encoding(p) - target).square().mean().backward()
        optimizer.step()
    assert encoding.scales[0] == encoding.scales[1]
    assert encoding.scales.tolist() == pytest.approx([0.3, 0.3, 0.9], abs=0.01)
    fixed = AFPE(64, (1, 1, 1), seed=5)
    fixed.load_state_dict(encoding.state_dict())
    assert torch.equal(fixed(p), encoding(p))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("afpe", {"scales": [1, 1]}, "2 scales for 3 axes"),
        ("afpe", {"scales": [1, 0, 1]}, "positive"),
        ("afpe", {"scales": [1, math.nan, 1]}, "finite"),
        ("afpe", {"scales": math.inf}, "finite"),
        ("afpe", {"dim": 7}, "even"),
        ("afpe", {"scales": [1, 2, 3], "learn_scales": True, "tied_axes": [0, 1]}, "equal scales"),
        ("afpe", {"learn_scales": True, "tied_axes": [2, 3]}, "between 0 and 2"),
        ("ifpe", {"scales": [1, 1, 2]}, "one scale"),
        ("spe", {"scales": 1}, "no scales"),
        ("lfpe", {"learn_scales": True}, "learn_scales"),
        ("apfe", {}, "Did you mean 'afpe'"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(InputError, match=message):
        build(name, 3, **options)


def test_wrong_axis_counts_are_refused():
    with pytest.raises(InputError, match="1 to 4 axes"):
        AFPE(8, [1] * 5)
    with pytest.raises(InputError, match="Expected 2 coordinates"):
        AFPE(8, [1, 1])(points(4, 3))
