"""Whatever a transform does to the pixels, the geometry beside them stays true."""

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import CenterSpatialCropd, RandSpatialCropd
from scipy.spatial.distance import pdist
from torch.nn.functional import affine_grid, grid_sample

from afpe_monai.data import collate
from afpe_monai.data import transforms as t


def volume(values, spacing=(1, 1, 1), **meta):
    affine = torch.diag(torch.tensor([*spacing, 1], dtype=torch.float64))
    return {
        "id": "case",
        "image": MetaTensor(torch.as_tensor(values)[None], affine=affine, meta=meta or None),
    }


def depth_ramp(slices, spacing):
    """Each voxel holds its own position along the last axis."""
    return volume((spacing * torch.arange(slices, dtype=torch.float32)).expand(2, 2, -1), (1, 1, spacing))


def test_resizing_keeps_the_extent_and_centres_it():
    batch = collate([t.Resized([4, 4, 4], [True, True, False])(volume(torch.ones(8, 2, 3), (1, 3, 5)))])
    assert batch["image"].shape == (1, 1, 4, 4, 3)
    assert batch["spacing"].tolist() == [[2, 1.5, 5]]
    assert batch["origin"].tolist() == [[-3, -2.25, -5]]


def test_dropping_slices_widens_their_spacing():
    batch = collate([t.DropSlicesd(3)(depth_ramp(7, 2))])
    assert batch["image"][0, 0, 0, 0].tolist() == [0, 6, 12]
    assert batch["spacing"].tolist() == [[1, 1, 6]]


@pytest.mark.parametrize("seed", range(6))
def test_a_random_slice_step_keeps_each_slice_at_its_position(seed):
    torch.manual_seed(seed)
    batch = t.RandBatchSliceStepd(4)(collate([depth_ramp(9, 2), depth_ramp(14, 0.5)]))
    for image, spacing, origin, size in zip(
        *map(batch.get, ("image", "spacing", "origin", "size")), strict=True
    ):
        torch.testing.assert_close(image[0, 0, 0, : size[2]], origin[2] + spacing[2] * torch.arange(size[2]))


@pytest.mark.parametrize(
    "augment",
    [
        t.RandBatchAffined(30, 0.2, 0.2, 0.5, 0.5),
        t.RandBatchBlurd(1),
        t.RandBatchIntensityd(1, contrast=0.5, limits=(0, 2)),
    ],
)
def test_padding_never_leaks_into_an_augmented_image(augment):
    image = augment(collate([volume(torch.ones(4, 4, 3)), volume(torch.ones(6, 6, 8))]))["image"][0, 0]
    torch.testing.assert_close(image[:4, :4, :3], torch.ones(4, 4, 3))
    assert image.count_nonzero() == 4 * 4 * 3


@pytest.mark.parametrize("shape", [(5, 2, 9, 7), (5, 2, 9, 7, 6), (5, 1, 9, 7, 1)])
def test_the_affine_resampling_equals_torchs(shape):
    augment, images = t.RandBatchAffined(30, 0.2, 0.2, 0.5, 0.5), torch.rand(shape)
    torch.manual_seed(0)
    turn, lengths, offset = augment._draw(images, len(shape) - 2)
    voxels = torch.diag(torch.tensor(shape[2:]).float())
    linear = voxels.inverse() @ turn @ voxels @ torch.diag_embed(lengths)
    grid = affine_grid(torch.cat([linear.flip(1, 2), offset.flip(1)[..., None]], 2), shape, False)
    torch.manual_seed(0)
    expected = grid_sample(images, grid, padding_mode="border", align_corners=False)
    torch.testing.assert_close(augment({"image": images})["image"], expected)


@pytest.mark.parametrize("seed", range(3))
def test_a_random_crop_equals_monais(seed):
    sample = volume(torch.rand(9, 7, 3), (1, 2, 3))
    ours, theirs = (
        crop.set_random_state(seed)(sample)["image"]
        for crop in (t.RandCropd(4), RandSpatialCropd("image", 4))
    )
    assert torch.equal(ours, theirs)
    torch.testing.assert_close(ours.affine, theirs.affine)


def test_monais_transforms_can_follow_ours_without_changing_the_input():
    sample = volume(torch.rand(6, 6, 6), (1, 2, 3))
    cropped = CenterSpatialCropd("image", 2)(t.NormalizeIntensityd(0, 1)(t.DropSlicesd(2)(sample)))["image"]
    assert cropped.affine[:3].tolist() == [[1, 0, 0, 2], [0, 2, 0, 4], [0, 0, 6, 0]]
    assert sample["image"].affine.diag().tolist() == [1, 2, 3, 1]
    assert (len(cropped.applied_operations), len(sample["image"].applied_operations)) == (1, 0)


def test_all_frames_of_a_clip_move_alike():
    clips = torch.rand(2, 1, 1, 8, 8).repeat(1, 1, 3, 1, 1)
    moved = t.RandBatchAffined(30, 0.2, 0.2, video=True)({"image": clips})["image"]
    assert torch.equal(moved[:, :, 0], moved[:, :, 2])
    assert not torch.allclose(moved, clips)


def counting_video(times):
    frames = torch.arange(len(times)).view(-1, 1, 1)
    return volume(frames, (np.diff(times).mean(), 1, 1), timestamps=np.array(times))


def test_frames_are_resampled_by_their_timestamps():
    steady = t.ResampleFramesd(10)(counting_video([0, 0.02, 0.09, 0.32, 0.4]))["image"]
    assert steady.flatten().tolist() == [0, 2, 2, 3, 4]
    assert float(steady.affine[0, 0]) == pytest.approx(0.1)


def test_clips_span_the_video_and_short_ones_are_padded(caplog):
    cut = t.Clipsd(frames=3, stride=2, fill=-1, count=3)
    batch = collate([cut(counting_video(np.arange(11) / 50))])
    assert batch["image"].flatten(1).tolist() == [[0, 2, 4], [3, 5, 7], [6, 8, 10]]
    assert batch["spacing"][:, 0].tolist() == pytest.approx([0.04] * 3)
    assert collate([cut(counting_video(np.arange(4) / 50))])["image"].flatten().tolist() == [0, 2, -1]
    assert "shorter than one clip" in caplog.text


def test_hull_points_are_a_boxs_corners_in_mm_however_they_are_mirrored():
    points = t.RandMirrorPointsd()(t.HullPointsd(reach=0)(volume(torch.ones(3, 4, 3, dtype=bool), (1, 1, 3))))
    assert points["image"][3].tolist() == [(3 - 1) / 2] * 8
    distances = pdist(points["image"][:3].T)
    assert (distances.min(), distances.max()) == pytest.approx((2, 7))


@pytest.mark.parametrize("shape", [(9, 3, 6), (9, 1, 6), (1, 1, 6), (1, 1, 1)])
def test_hull_points_lie_narrowest_along_x_and_longest_along_z(shape):
    points = t.HullPointsd(reach=0)(volume(torch.ones(shape, dtype=bool)))["image"].numpy()
    narrowest, *others = sorted(side - 1 for side in shape)
    assert np.ptp(points[0]) == pytest.approx(narrowest, abs=1e-5)
    assert np.ptp(points[2]) == pytest.approx(np.hypot(*others) if narrowest else max(others), abs=1e-5)


def test_small_shapes_are_padded_with_their_own_points():
    small, large = (t.VoxelPointsd(20)(volume(torch.ones(size, 2, 2, dtype=bool))) for size in (1, 9))
    batch = collate([small, large])["image"]
    assert [len(points.T.unique(dim=0)) for points in batch] == [4, 20]
