"""After augmentation, a batch's spacing still tells the truth."""

import pytest
import torch

from afpe_monai.data.transforms import RandBatchAffined


def balls(size, spacing, radius, count=16):
    steps = [(torch.arange(n) - (n - 1) / 2) * mm for n, mm in zip(size, spacing, strict=True)]
    distance = torch.stack(torch.meshgrid(steps, indexing="ij")).norm(dim=0)
    geometry = {"spacing": torch.tensor(spacing), "origin": torch.stack([step[0] for step in steps])}
    image = (distance < radius).float().expand(count, 1, *size)
    return {"image": image, **{key: value.expand(count, -1) for key, value in geometry.items()}}


@pytest.mark.parametrize(("size", "spacing"), [((60, 180), (1.0, 1.0)), ((60, 120), (2.0, 0.5))])
def test_a_turned_circle_stays_a_circle(size, spacing):
    batch = balls(size, spacing, radius=20)
    torch.manual_seed(0)
    turned = RandBatchAffined(degrees=45)(batch)["image"]
    assert ((turned - batch["image"]).abs().sum(dim=(1, 2, 3)) < 0.08 * batch["image"][0].sum()).all()


@pytest.mark.parametrize("padded", [False, True])
def test_a_zoomed_ball_keeps_its_volume_and_its_centre(padded):
    batch = balls((48, 48, 24), (1.0, 1.0, 2.0), radius=12)
    batch |= {"size": torch.tensor([48, 48, 24]).expand(16, -1)} if padded else {}
    torch.manual_seed(0)
    zoomed = RandBatchAffined(zoom=0.3)(batch)
    volumes = zoomed["image"].sum(dim=(1, 2, 3, 4)) * zoomed["spacing"].prod(dim=1)
    assert volumes.tolist() == pytest.approx([4 / 3 * torch.pi * 12**3] * 16, rel=0.04)
    assert zoomed["spacing"].std(dim=0).min() > 0.05
    torch.testing.assert_close(zoomed["origin"], -zoomed["spacing"] * torch.tensor([47, 47, 23]) / 2)


def test_part_of_a_scan_gets_thinner_slices():
    batch = balls((4, 4, 40), (1.0, 1.0, 3.0), radius=1)
    batch["image"] = (3.0 * torch.arange(40)).expand(16, 1, 4, 4, 40)  # each voxel holds its depth in mm
    cut = RandBatchAffined(partial=1)(batch)
    torch.testing.assert_close(
        cut["image"][:, 0, 0, 0, 21] - cut["image"][:, 0, 0, 0, 20], cut["spacing"][:, 2], atol=1e-3, rtol=0
    )
