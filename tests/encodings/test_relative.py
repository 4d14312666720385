import math

import pytest
import torch

from afpe_monai.encodings import DistanceAFPE, RotaryAFPE

LENGTHS = torch.tensor([40.0, 40.0, 20.0])
SCALES = (1 / (2 * math.pi * LENGTHS)).tolist()


def tokens(count=9, heads=2, features=8):
    random = torch.Generator().manual_seed(0)
    query, key = torch.randn(2, 1, heads, count, features, generator=random)
    return query, key, 30 * torch.randn(1, count, 3, generator=random)


def test_rotary_scores_depend_only_on_offsets():
    (query, key, places), rotary = tokens(), RotaryAFPE(8, 2, SCALES)
    here, moved = (
        rotary(query, at) @ rotary(key, at).mT for at in (places, places + torch.tensor([70, -9, 33]))
    )
    torch.testing.assert_close(here, moved, atol=1e-4, rtol=0)
    assert not torch.allclose(here, query @ key.mT, atol=0.1)


@pytest.mark.parametrize("offset", [(40.0, 0, 0), (0, 0, 20.0), (20.0, 60, 10)])
def test_rotary_similarity_is_the_gaussian_of_the_offset(offset):
    rotary, same = RotaryAFPE(40_000, 1, SCALES), torch.ones(1, 1, 2, 40_000)
    first, second = rotary(same, torch.tensor([[(0, 0, 0), offset]]))[0, 0]
    expected = math.exp(-0.5 * (torch.tensor(offset) / LENGTHS).square().sum())
    assert float(first @ second / 40_000) == pytest.approx(expected, abs=0.02)


def test_the_distance_form_attends_as_a_dense_mask_would():
    query, key, places = tokens()
    longer_query, longer_key = DistanceAFPE(SCALES)(query, key, places)
    mask = -0.5 * torch.cdist(places / LENGTHS, places / LENGTHS).square()
    expected = (query @ key.mT + mask).softmax(-1)
    torch.testing.assert_close((longer_query @ longer_key.mT).softmax(-1), expected, atol=1e-5, rtol=0)
