import math

import pytest
import torch

from afpe_monai import AFPE, InputError
from afpe_monai.encodings.scales import scales_from_lengths, thick_slice_scales


def test_thick_slice_rules():
    assert thick_slice_scales("times_anisotropy", 4) == (0.5, 0.5, 2.0)
    assert thick_slice_scales("over_anisotropy", 4) == (0.5, 0.5, 0.125)


def test_similarity_at_one_correlation_length():
    encoding = AFPE(40_000, "20 mm, 3 cm, 200ms")
    similarity = encoding(torch.diag(torch.tensor([20, 30, 0.2]))) @ encoding(torch.zeros(3)) / 20_000
    assert similarity.tolist() == pytest.approx([math.exp(-0.5)] * 3, abs=0.015)


@pytest.mark.parametrize("text", ["20 mm, 20 mm, 0.2 s", "0.2 s, 2 cm", ["200 ms", "20 mm", "20mm"]])
def test_lengths_find_their_axes(text):
    expected = [1 / (2 * math.pi * length) for length in (0.2, 20, 20)]
    assert scales_from_lengths(text, ["s", "mm", "mm"]) == pytest.approx(expected)


@pytest.mark.parametrize("text", ["20 mm, 20 mm", "1 s", "0 mm", "20 miles", "0,2 mm", "20 mm, 1 s", "20"])
def test_lengths_that_do_not_fit_are_refused(text):
    with pytest.raises(InputError, match="scales"):
        scales_from_lengths(text, ["mm"] * 3)
