import numpy as np
import pytest

from afpe_monai.analysis.plots import encodings_at, similarity_map, similarity_maps
from afpe_monai.encodings import ENCODINGS, build_encoding
from afpe_monai.errors import InputError


def test_afpe_approaches_its_gaussian_kernel():
    rows, columns = np.meshgrid(np.linspace(-0.5, 0.5, 9), np.linspace(-0.5, 0.5, 5), indexing="ij")
    expected = np.exp(-2 * np.pi**2 * ((0.3 * rows) ** 2 + (1.5 * columns) ** 2))
    found = similarity_map(build_encoding("afpe", 20_000, 2, (0.3, 1.5)), (9, 5))
    np.testing.assert_allclose(found, expected, atol=0.03)


@pytest.mark.parametrize(("axes", "shape"), [((0, -1), (3, 7)), ((2, 1), (7, 5))])
def test_a_plane_of_a_volume_for_every_encoding(axes, shape):
    encodings = {name: build_encoding(name, 24, 3, grid_size=(3, 5, 7)) for name in ENCODINGS}
    for name, panel in zip(ENCODINGS, similarity_maps(encodings, (3, 5, 7), axes).axes, strict=False):
        image = panel.images[0].get_array()
        assert image.shape == shape
        assert image[shape[0] // 2, shape[1] // 2] == pytest.approx(0 if name == "none" else 1, abs=1e-5)


def test_titles_state_the_scales():
    encodings = encodings_at((0.5, 2), (2, 0.5))
    assert list(encodings) == ["SPE", "IFPE, scale 1", "AFPE, scales 0.5, 2", "AFPE, scales 2, 0.5"]
    assert encodings["AFPE, scales 2, 0.5"].scales.tolist() == [2, 0.5]
    with pytest.raises(InputError, match="two different axes"):
        similarity_maps(encodings, (5, 5), axes=(0, 2))
