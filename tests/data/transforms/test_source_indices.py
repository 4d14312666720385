"""Each voxel of a case can be traced to the array that its file stores."""

import numpy as np
import pytest
from monai.transforms import CenterSpatialCropd, RandSpatialCropd
from nibabel.affines import apply_affine
from PIL import Image

from afpe_monai import InputError
from afpe_monai.data import CachedCases
from afpe_monai.data import transforms as t
from afpe_monai.data.cases import Case
from afpe_monai.data.transforms.base import source_indices
from tests.data.readers.builders import write_cine, write_nifti

SHAPE = (24, 20, 18)
TURNED = np.array([[0, 0, 2.0, -7], [0.5, 0, 0, 30], [0, -0.8, 0, 4], [0, 0, 0, 1]])


def traced(case, reading, sampling=()):
    """The image and each voxel's stored index, as a second run gets them from the cache."""
    assert CachedCases([case], reading, []).find_problems() == []
    cases = CachedCases([case], reading, sampling)
    image = [cases[0] for _ in range(2)][-1]["image"]
    indices = np.moveaxis(np.indices(np.atleast_3d(image[0].numpy()).shape), 0, -1)
    return image, apply_affine(source_indices(image), indices)


@pytest.mark.parametrize("axis", range(3))
def test_through_cropping_resizing_and_sampling(axis, tmp_path):
    mask = np.pad(np.ones((20, 16, 16), np.uint8), [(1, 3), (3, 1), (2, 0)])
    case = Case(
        write_nifti(tmp_path / "scan.nii", np.indices(SHAPE, np.int16)[axis] * 10, affine=TURNED),
        (1.0,),
        id="a",
        mask=write_nifti(tmp_path / "mask.nii", mask, affine=TURNED),
    )
    reading = [
        t.LoadScand("volume"),
        t.WindowVolumed((0, 1), "as_is"),
        t.CropToMaskd(),
        t.Resized([8, 40, 8]),
    ]
    # The middle only: resizing repeats the edge.
    sampling = [
        CenterSpatialCropd("image", [6, 30, 6]),
        RandSpatialCropd("image", 5),
        t.RandCropd([3, 4, None]),
    ]
    image, indices = traced(case, reading, [*sampling, t.DropSlicesd(2), t.NormalizeIntensityd(0, 10)])
    assert image.shape == (1, 3, 4, 3)
    np.testing.assert_allclose(indices[..., axis], image[0], atol=0.051)
    assert tuple(image.meta["spatial_shape"]) == SHAPE


def test_through_selecting_a_shape(tmp_path):
    labels = np.zeros(SHAPE, np.uint8)
    labels[3:6, 7:9, 11], labels[9, 9, 9] = 2, 1
    case = Case(write_nifti(tmp_path / "mask.nii", labels, affine=TURNED), (1.0,), id="a", label=2)
    image, indices = traced(case, [t.LoadScand("mask"), t.SelectShaped()])
    assert sorted(indices[image[0].numpy()].round(4).tolist()) == np.argwhere(labels == 2).tolist()


@pytest.mark.parametrize("axis", range(2))
def test_through_a_given_spacing_in_a_picture(axis, tmp_path):
    Image.fromarray(np.indices((24, 20), np.uint8)[axis] * 10).save(tmp_path / "a.png")
    reading = [t.LoadScand("radiograph", spacing=[0.2, 0.7]), t.Resized([12, 10])]
    image, indices = traced(
        Case(tmp_path / "a.png", (1.0,), id="a"), reading, [CenterSpatialCropd("image", 6)]
    )
    np.testing.assert_allclose(10 * indices[:, :, 0, axis], image[0], atol=1e-6)


def test_through_cutting_a_clip(tmp_path):
    frames = np.indices(SHAPE, np.uint8)[0, :23]  # The last tick then falls on a frame.
    case = Case(write_cine(tmp_path / "a.dcm", frames), (1.0,), id="a")
    reading = [t.LoadScand("video"), t.Resized([None, 8, 8]), t.ResampleFramesd(25)]
    image, indices = traced(case, reading, [t.RandClipd(3, 2, 0)])
    np.testing.assert_allclose(indices[..., 0], image[0], atol=1e-6)


@pytest.mark.parametrize("transform", [t.Resized, t.RandCropd])
def test_a_size_for_other_axes_is_refused(transform):
    with pytest.raises(InputError, match=r"3 axes, but size is \[4, 4\]"):
        transform([4, 4])(t.LoadScand("volume")({"image": np.ones(SHAPE)}))
