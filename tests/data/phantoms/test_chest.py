import numpy as np
import pytest
from PIL import Image, ImageOps
from scipy import ndimage

from afpe_monai.data.phantoms import ZONES, write_chest_phantoms
from afpe_monai.data.sources.published import read_nih
from afpe_monai.errors import InputError


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chest")
    write_chest_phantoms(folder, 80, seed=0)
    return read_nih(folder, seed=0)


def findings_in(image):
    """Find the near-white and near-black blobs, and name each by its look and nearest zone."""
    pixels = np.asarray(image)
    extreme = ndimage.binary_fill_holes((pixels > 190) | (pixels < 25))
    blobs, count = ndimage.label(ndimage.binary_opening(extreme, iterations=2))
    found = set()
    for blob in range(1, count + 1):
        y, x = np.argwhere(blobs == blob).mean(axis=0)
        zone = np.linalg.norm(np.subtract(ZONES, (abs(x / 112 - 1), y / 112 - 1)), axis=1).argmin()
        bright_core = pixels[round(y), round(x)] > 128
        bright_rim = pixels[round(y) - 16 : round(y) + 17, round(x)].max() > 190
        found.add(zone + 7 * (0 if bright_core else 2 if bright_rim else 1))
    return found


def test_layout_and_labels(cohort):
    assert [len(cases) for cases in cohort.splits.values()] == [56, 12, 12]
    targets = np.array([case.target for cases in cohort.splits.values() for case in cases])
    assert targets.any(axis=0).all()
    np.testing.assert_array_equal(targets[:, -1], ~targets[:, :-1].any(axis=1))


@pytest.mark.parametrize(("flip", "degrees", "margin"), [(False, 0, 0), (True, 15, 8), (False, -15, 8)])
def test_findings_can_be_read_after_augmentation(cohort, flip, degrees, margin):
    for case in cohort.splits["train"]:
        with Image.open(case.scan) as image:
            assert (image.size, image.mode) == ((224, 224), "L")
            turned = (ImageOps.mirror(image) if flip else image).rotate(degrees, fillcolor=100)
        seen = ImageOps.crop(turned, margin).resize((224, 224))
        assert findings_in(seen) == set(np.flatnonzero(case.target[:-1]))


def test_the_seed_decides(tmp_path):
    contents = []
    for index, seed in enumerate((1, 1, 2)):
        write_chest_phantoms(tmp_path / str(index), 3, seed)
        contents.append([path.read_bytes() for path in sorted((tmp_path / str(index)).rglob("*.*"))])
    assert contents[0] == contents[1] != contents[2]


def test_too_few_are_refused(tmp_path):
    with pytest.raises(InputError, match="3 or more"):
        write_chest_phantoms(tmp_path, 2, seed=0)
