from dataclasses import fields, replace

import pytest
import torch
from monai.data import MetaTensor

from afpe_monai import InputError
from afpe_monai.data.crops import Augmentation, CropSampler, normalize
from afpe_monai.data.preprocessing import CPU_BUDGET, GPU_BUDGET, find_mirror_axes, plan_crops
from afpe_monai.networks.blocks import APART
from afpe_monai.networks.segnet import AFPESegNet
from afpe_monai.tasks.segmentation import dice_cross_entropy
from afpe_monai.workflow.optimization import Muon

NONE = Augmentation(**{f.name: (0, 0) if isinstance(f.default, tuple) else 0 for f in fields(Augmentation)})
RAW = (0, 1)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def ramp(axis=2, shape=(8, 8, 40), spacing=(1, 1, 1), first=1):
    """A case whose values and labels both count along one axis."""
    counts = torch.arange(first, first + shape[axis], dtype=torch.uint8)
    values = counts.view([-1 if each == axis else 1 for each in range(len(shape))]).expand(1, *shape)
    return values, values, spacing


def blobs(*corners):
    label = torch.zeros(1, 40, 40, 20, dtype=torch.uint8)
    for value, (row, column, depth) in enumerate(corners, 1):
        label[0, row : row + 4, column : column + 4, depth : depth + 2] = value
    return 50 * label, label, (1, 1, 1)


@pytest.mark.parametrize("shape", [(8, 12, 4), (8, 12)])
def test_an_unchanged_crop_is_the_scan_as_prediction_normalises_it(shape):
    image = torch.rand(2, *shape).mul(255).round() * torch.tensor([1, 0]).view(2, *[1] * len(shape))
    label = torch.arange(image[0].numel()).view(1, *shape) % 200
    sampler = CropSampler(
        [(MetaTensor(image), label, (1, 1, 1)[: len(shape)])], shape, 300, augmentation=NONE
    )
    batch = sampler()
    whole = (batch["label"] != 255).flatten(1).all(1)
    expected = (image - image.flatten(1).mean(1).view(2, *[1] * len(shape))) / image[0].std(correction=0)
    assert whole.any()
    assert batch["label"].dtype == torch.uint8
    assert (batch["label"][whole] == label).all()
    torch.testing.assert_close(batch["image"][whole][0], expected)
    torch.testing.assert_close(normalize(image), expected)


def test_a_changed_gamma_is_normalised_as_a_scan_of_that_gamma_would_be():
    case, changes = ramp(shape=(4, 4, 200)), replace(NONE, gamma=(1, 0.5))
    image = CropSampler([case], (4, 4, 200), 5, augmentation=changes)()["image"][:, 0, 2, 2]
    torch.testing.assert_close(image.mean(1), torch.zeros(5), atol=1e-4, rtol=0)
    torch.testing.assert_close(image.std(1, correction=0), torch.ones(5))
    assert image[:, 0].std() > 0.05


@pytest.mark.parametrize("axis", [0, 1])
def test_labels_follow_the_image_through_every_warp(axis):
    warps = replace(NONE, rotation=(1, 3), zoom=(1, 0.4), elastic=(1, 0.1))
    cases = [ramp(axis, (30, 17, 3)), ramp(axis, (11, 40, 5), first=100)]
    batch = CropSampler(cases, (16, 24, 2), 20, normalization=RAW, mirror_axes=(0, 1), augmentation=warps)()
    inside = batch["label"] != 255
    assert 0.3 < (batch["image"] - batch["label"])[inside].abs().max() <= 0.5001
    assert batch["image"][~inside].unique().tolist() == [0]


@pytest.mark.parametrize(("beyond", "most"), [(0, 1), (1, 3)])
def test_only_an_empty_end_slice_is_repeated(beyond, most):
    case, changes = ramp(shape=(4, 4, 6), first=0), replace(NONE, beyond=beyond)
    batch = CropSampler([case], (4, 4, 5), 200, normalization=RAW, foreground=0, augmentation=changes)()
    slices = batch["label"][:, 0, 2, 2]
    assert ((slices == 0).sum(1).max(), (slices == 5).sum(1).max()) == (most, 1)
    assert (batch["image"][:, 0, 2, 2] == slices).all()


def test_thick_slices_are_centred_on_their_labels_and_know_their_positions():
    changes = replace(NONE, thicker=1)
    batch = CropSampler([ramp(shape=(8, 8, 200))], (4, 4, 4), 80, normalization=RAW, augmentation=changes)()
    image, label = (batch[key][:, 0, 2, 2].float() for key in ("image", "label"))
    inner = (label > 3) & (label < 198)
    torch.testing.assert_close(image[inner], label[inner])
    assert batch["spacing"][:, 2].unique().tolist() == [2, 3, 4, 5, 6]
    assert torch.equal(batch["positions"], label - label[:, :1])


def test_a_thick_slice_is_the_mean_of_its_slab():
    _, label, spacing = ramp(shape=(8, 8, 30))
    case, changes = ((label == 15) * 240, label, spacing), replace(NONE, thicker=1)
    batch = CropSampler([case], (4, 4, 5), 200, normalization=RAW, augmentation=changes, pack=False)()
    image, label = (batch[key][:, 0, 2, 2].float() for key in ("image", "label"))
    thickness, away = batch["spacing"][:, 2:], (label - 15).abs()
    shares = torch.where(away < thickness / 2, 1, torch.where(away == thickness / 2, 0.5, 0))
    torch.testing.assert_close(image, 240 * shares / thickness)


def test_interpolated_slices_are_unlabelled():
    case, changes = ramp(spacing=(1, 1, 8)), replace(NONE, thinner=1)
    batch = CropSampler([case], (4, 4, 5), 9, normalization=RAW, augmentation=changes)()
    image, label = (batch[key][:, 0, 2, 2].float() for key in ("image", "label"))
    assert (label[:, 1::2] == 255).all()
    assert torch.equal(label[:, ::2], image[:, ::2])
    assert (image.diff() == 0.5).all()
    assert (batch["positions"].diff() == 4).all()


@pytest.mark.parametrize("pack", [True, False])
def test_a_short_case_is_followed_by_another_far_away_or_by_padding(pack):
    batch = CropSampler([ramp(shape=(8, 8, 3))], (4, 4, 6), 1, augmentation=NONE, pack=pack)()
    assert batch["label"][0, 0, 2, 2].tolist() == [1, 2, 3, *([1, 2, 3] if pack else [255] * 3)]
    assert ("positions" in batch) == pack
    if pack:
        assert (batch["positions"].diff()[0] >= APART).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_only_the_given_axes_are_mirrored(axis):
    def directions(mirror_axes):
        sampler = CropSampler(
            [ramp(axis, (20, 20, 20))], (4, 4, 4), 20, mirror_axes=mirror_axes, augmentation=NONE
        )
        return sampler()["label"][..., 1:3, 1:3, 1:3].int().diff(dim=axis + 2).unique().tolist()

    assert directions([axis]) == [-1, 1]
    assert directions({0, 1, 2} - {axis}) == [1]


def test_a_tiny_structure_is_seen_as_often_as_a_large_one():
    label = torch.zeros(1, 100, 100, 30, dtype=torch.uint8)
    label[0, :40, :40], label[0, 80, 80, 20] = 1, 200
    crops = CropSampler([(label, label, (1, 1, 1))], (8, 8, 4), 400, foreground=1, augmentation=NONE)()
    assert (crops["label"] == 200).flatten(1).any(1).float().mean() == pytest.approx(0.5, abs=0.08)


def test_cases_past_the_budget_take_turns():
    cases = [ramp(shape=(8, 4 + index, 2), first=10 * index + 1) for index in range(8)]
    assert CropSampler(cases, (4, 4, 2), 1, memory_budget=2 * 16 * sum(range(4, 12))).held_share == 1
    sampler, seen = CropSampler(cases, (4, 4, 2), 40, memory_budget=800, augmentation=NONE), []
    for turn in range(15):
        sampler.rotate(turn)
        seen.append(set((sampler()["label"][:, 0, 2, 2, 0] // 10).tolist()))
    assert max(sum(32 * (4 + index) for index in held) for held in seen) <= 800
    assert set().union(*seen) == set(range(8))


def test_the_global_generator_decides_a_batch():
    sampler, state = CropSampler([ramp()], (8, 8, 4), 2), torch.get_rng_state()
    first, second = sampler()["image"], sampler()["image"]
    torch.set_rng_state(state)
    assert torch.equal(sampler()["image"], first)
    assert not torch.equal(second, first)


def test_a_step_reads_nothing_back():
    sampler = CropSampler([ramp()], (8, 8, 4), 2, "meta", mirror_axes=[0])
    network = AFPESegNet(3, 1, 3, (12,)).to("meta")
    optimizer = Muon(network.parameters(), torch.tensor(0.02, device="meta"))
    batch = sampler()
    dice_cross_entropy(network(batch["image"], positions=batch["positions"]), batch["label"]).backward()
    optimizer.step()
    assert len(optimizer.state) == len(list(network.parameters()))
    assert all(each.is_meta for state in optimizer.state.values() for each in state.values())


def test_unusable_cases_are_refused():
    image, label, spacing = ramp()
    with pytest.raises(InputError, match="does not fit"):
        CropSampler([(image, label[..., 1:], spacing)], (4, 4, 4), 1)
    with pytest.raises(InputError, match="no labelled voxel"):
        CropSampler([(image, torch.full_like(label, 255), spacing)], (4, 4, 4), 1)


def test_an_axis_along_which_structures_keep_their_order_has_a_side():
    assert find_mirror_axes([blobs((5, at, 9), (30, at, 9)) for at in (3, 20, 30)]) == (1, 2)
    assert find_mirror_axes([blobs((5, 5, 3), (30, 5, 15)), blobs((30, 5, 3), (5, 5, 15))]) == (0, 1)
    assert find_mirror_axes([blobs((18, 4, 9)), blobs((17, 6, 9))]) == (0, 2)
    assert find_mirror_axes([blobs((18, 4, 9)), blobs((17, 30, 9))]) == (0, 1, 2)


@pytest.mark.parametrize(
    ("name", "has_side"),
    [
        ("kidney_left", True),
        ("RightLung", True),
        ("Parotid_L", True),
        ("bright lesion", False),
        ("L1", False),
    ],
)
def test_a_name_with_a_side_rules_out_mirroring(name, has_side):
    assert find_mirror_axes([blobs((18, 18, 9))], [name]) == (() if has_side else (0, 1, 2))


@pytest.mark.parametrize(
    ("shape", "spacing"),
    [
        ((35, 50, 35), (1, 1, 1)),
        ((200, 220, 9), (1.6, 1.6, 10)),
        ((512, 512, 600), (1, 1, 1)),
        ((9, 300), (1, 1)),
    ],
)
def test_a_plan_keeps_to_its_budget_and_fits_its_network(shape, spacing):
    small, large = plan_crops([shape], [spacing], CPU_BUDGET), plan_crops([shape], [spacing], GPU_BUDGET)
    for plan, voxels in ((small, 150_000), (large, 2_500_000)):
        crop = [*plan["image_size"], plan["slices"]]
        assert plan["batch_size"] * torch.tensor(crop).prod() < 1.2 * voxels
        assert not any(side % 2 ** (len(plan["features"]) - 1) for side in crop[:2])
        assert all(side <= max(1.3 * whole, 32) for side, whole in zip(crop, (*shape, 1), strict=False))


@pytest.mark.parametrize(
    ("shape", "spacing", "crop_size", "levels"),
    [((35, 50, 36), (1, 1, 1), (32, 48, 18), 4), ((200, 228, 9), (1.6, 1.6, 10), (112, 112, 4), 5)],
)
def test_the_hippocampus_and_the_heart_get_the_crops_that_were_validated(shape, spacing, crop_size, levels):
    plan = plan_crops([shape], [spacing], CPU_BUDGET)
    assert ((*plan["image_size"], plan["slices"]), plan["batch_size"], len(plan["features"])) == (
        crop_size,
        3,
        levels,
    )
