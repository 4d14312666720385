import nibabel
import numpy as np
import pytest
from monai.transforms import Compose
from PIL import Image

from afpe_monai import InputError
from afpe_monai.data import CachedCases, Scan, collate
from afpe_monai.data import transforms as t
from afpe_monai.data.cases import Case
from afpe_monai.data.dataset import Preprocessor
from afpe_monai.data.geometry import Source
from afpe_monai.tasks import Segmentation

RANDOM = np.random.default_rng(0)
VOXELS = RANDOM.integers(0, 256, (6, 8, 10)).astype(np.int16)
AFFINE = np.array([[0, 0, 1.5, 3], [-4, 0, 0, 5], [0, 1.5, 0, -7], [0, 0, 0, 1]])


def prepare(case, *steps):
    return Preprocessor(Compose(steps))(case)


def test_an_array_with_an_affine_is_its_nifti_file(tmp_path):
    nibabel.Nifti1Image(VOXELS, AFFINE).to_filename(path := tmp_path / "scan.nii")
    assert np.array_equal(Scan.read(path).voxels[0], VOXELS)
    expected = collate([prepare(Case(path), t.LoadScand("volume"))])
    for scan in Scan.from_array(VOXELS, affine=AFFINE), Scan.read(path):
        batch = collate([prepare(Case(scan), t.LoadScand("volume"))])
        assert batch.keys() == expected.keys()
        for key in "image", "spacing", "origin", "source_spacing":
            assert np.array_equal(batch[key], expected[key])


def test_axes_turn_an_array_and_its_spacing():
    image = prepare(Case(Scan.from_array(VOXELS.T, (3, 2, 1), axes="SPL")), t.LoadScand("volume"))["image"]
    assert np.array_equal(image[0], VOXELS)
    assert np.array_equal(image.affine.diagonal(), [-1, -2, 3, 1])


@pytest.mark.parametrize(
    ("scan", "kind"),
    [
        (Scan.from_array(VOXELS, affine=AFFINE), "volume"),
        (Scan.from_array(VOXELS, (4, 1.5, 1.5)), "volume"),
        (Scan.from_array(VOXELS[0], (1.5, 1.5)), "image"),
    ],
)
def test_labels_go_back_to_the_order_of_the_array(scan, kind):
    labels = (scan.voxels[0] > 128).astype(np.uint8)
    case = Case(scan, segmentation=scan.like(labels))
    sample = prepare(case, t.LoadScand(kind), t.ToStackd(1.5, [8, 8], Segmentation(("bright",), (1,))))
    assert np.array_equal(sample["label"] > 0, sample["image"] > 128)
    assert np.array_equal(Source(**sample["source"]).as_stored(np.atleast_3d(sample["label"][0])), labels)


def test_scans_serve_as_channels_and_masks():
    scan, mask = Scan.from_array(VOXELS, (1, 1, 1)), np.zeros(VOXELS.shape, bool)
    mask[1:5, 2:6, 3:7] = True
    case = Case(scan, channels=(scan.like(-VOXELS),), mask=scan.like(mask))
    image = prepare(case, t.LoadScand("volume"), t.CropToMaskd())["image"]
    assert np.array_equal(image, np.stack([VOXELS, -VOXELS])[:, 1:5, 2:6, 3:7])


@pytest.mark.parametrize("colour", [False, True])
def test_a_colour_array_is_its_picture(tmp_path, colour):
    pixels = RANDOM.integers(0, 256, (9, 7, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "picture.png")
    load = t.LoadScand("radiograph", colour=colour)
    for scan in Scan.from_array(pixels), Scan.read(path):
        assert np.array_equal(prepare(Case(scan), load)["image"], prepare(Case(path), load)["image"])


def test_a_video_keeps_its_times():
    video = Scan.from_array(VOXELS.astype(np.uint8), 0.5, frame_rate=20)
    image = prepare(Case(video), t.LoadScand("video"))["image"]
    assert np.allclose(image.meta["timestamps"], np.arange(6) / 20)
    assert np.allclose(image.affine.diagonal(), [0.05, 0.5, 0.5, 1])
    with pytest.raises(InputError, match="it is a video"):
        prepare(Case(video), t.LoadScand("volume"))


def test_scans_reach_the_disk_only_when_memory_is_short(tmp_path, monkeypatch):
    monkeypatch.setenv("AFPE_MONAI_CACHE", str(tmp_path))
    cases = [Case(Scan.from_array(VOXELS, spacing), target=(1.0,)) for spacing in (1, 2)]
    for budget, files in (2**20, 0), (0, 0), (1, 1):
        assert not CachedCases(cases, [t.LoadScand("volume")], [], memory_budget=budget).find_problems()
        assert len(list(tmp_path.rglob("*.pt"))) == files


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"spacing": (1, 0, 1)}, "above 0"),
        ({"spacing": 1, "affine": AFFINE}, "whole geometry"),
        ({"axes": "LRS"}, "one letter each"),
        ({"affine": np.eye(3)}, "4 × 4"),
        ({"frame_rate": 0}, "frame_rate above 0"),
    ],
)
def test_impossible_geometry_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        Scan.from_array(VOXELS, **options)
