import io

import pytest
import torch
from monai.losses import DiceLoss
from torch import nn
from torch.nn import functional

from afpe_monai.tasks.segmentation import dice_cross_entropy
from afpe_monai.workflow.optimization import Muon, orthogonalize


def network():
    torch.manual_seed(0)
    layers = nn.Sequential(
        nn.Conv2d(1, 12, 3), nn.GroupNorm(2, 12), nn.Conv2d(12, 16, 3), nn.Conv2d(16, 2, 1)
    )
    return layers.to(memory_format=torch.channels_last)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        image = torch.randn(2, 1, 8, 8, generator=torch.Generator().manual_seed(step))
        model(image).square().mean().backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(each.contiguous() for each in model.parameters())


def quintic_of_singular_values(matrix):
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


@pytest.mark.parametrize(("rows", "rank", "columns"), [(16, 16, 144), (40, 12, 12), (64, 2, 576)])
def test_only_the_singular_values_change(rows, rank, columns):
    torch.manual_seed(0)
    matrix = torch.randn(rows, rank) @ torch.randn(rank, columns)
    expected = quintic_of_singular_values(matrix)
    torch.testing.assert_close(orthogonalize(matrix[None])[0], expected, atol=2e-3, rtol=0)


def test_a_convolution_follows_its_orthogonalised_nesterov_momentum():
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(16, 12, 3, 3).contiguous(memory_format=torch.channels_last))
    expected, momentum = weight.detach().clone(), 0
    optimizer = Muon([weight], lr=0.1, weight_decay=0.5, momentum=0.8)
    for gradient in torch.randn(3, *weight.shape):
        weight.grad = gradient
        optimizer.step()
        momentum = 0.8 * momentum + gradient
        update = quintic_of_singular_values((gradient + 0.8 * momentum).flatten(1))
        expected = 0.95 * expected - 0.1 * update.view(weight.shape)
    torch.testing.assert_close(weight.detach(), expected, atol=1e-4, rtol=0)


def test_the_rest_follows_adamw_with_no_decay_of_biases():
    ours, theirs = network(), network()
    groups = [
        {
            "params": [each for each in theirs.parameters() if (each.dim() > 1) == decays],
            "weight_decay": decays,
        }
        for decays in (True, False)
    ]
    found = train(ours, Muon(ours.parameters(), 0.02, 1.0, adamw_ratio=0.5, orthogonalize=False), range(3))
    torch.testing.assert_close(found, train(theirs, torch.optim.AdamW(groups, 0.01), range(3)))


def test_a_rate_in_a_tensor_is_scheduled_in_place():
    model, other, rate = network(), network(), torch.tensor(0.02)
    optimizer = Muon(model.parameters(), rate)
    moved = train(model, optimizer, range(2))
    torch.testing.assert_close(moved, train(other, Muon(other.parameters(), 0.02), range(2)))
    rate.zero_()
    assert torch.equal(train(model, optimizer, range(2)), moved)


def test_it_resumes_exactly():
    model, file = network(), io.BytesIO()
    optimizer = Muon(model.parameters())
    train(model, optimizer, range(2))
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    file.seek(0)
    resumed = network()
    fresh = Muon(resumed.parameters(), lr=1.0)
    for part, state in zip((resumed, fresh), torch.load(file), strict=True):
        part.load_state_dict(state)
    assert torch.equal(train(resumed, fresh, range(2, 4)), train(model, optimizer, range(2, 4)))


def test_the_loss_is_monais_dice_plus_cross_entropy_of_the_labelled_voxels():
    torch.manual_seed(0)
    logits, label = torch.randn(2, 4, 6, 7, 5), torch.randint(4, (2, 1, 6, 7, 5), dtype=torch.uint8)
    label[..., 3:] = 255
    known = logits[..., :3], label[..., :3].long()
    dice = DiceLoss(False, to_onehot_y=True, softmax=True, batch=True, smooth_nr=1, smooth_dr=1)
    expected = dice(*known) + functional.cross_entropy(known[0], known[1][:, 0])
    torch.testing.assert_close(dice_cross_entropy(logits, label), expected)
    assert dice_cross_entropy(logits, torch.full_like(label, 255)) == 0
