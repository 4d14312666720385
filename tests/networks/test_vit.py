import copy
import pickle

import pytest
import torch
from torch import nn

from afpe_monai import AFPEViT, InputError
from afpe_monai.encodings import ENCODINGS

PHYSICAL = {"coordinates": "physical", "scales": "8 mm"}


def small(**options):
    torch.manual_seed(0)
    sizes = {"img_size": 8, "patch_size": (4, 4, 2), "hidden_size": 24, "mlp_dim": 32, "num_layers": 2}
    return AFPEViT(**{**sizes, "num_heads": 2, "num_classes": 3, **options}).eval()


def torch_layer(block):
    """The same weights in torch's own encoder layer, which computes every token in the plain way."""
    layer = nn.TransformerEncoderLayer(
        24, 2, 32, dropout=0, activation="gelu", batch_first=True, norm_first=not block.post_norm
    )
    layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias = block.attn.qkv.weight, block.attn.qkv.bias
    layer.self_attn.out_proj = block.attn.out_proj
    for name in ("linear1", "linear2", "norm1", "norm2"):
        setattr(layer, name, getattr(block, name))
    return layer


@pytest.mark.parametrize("qkv_bias", [False, True])
@pytest.mark.parametrize("post_norm", [False, True])
def test_outputs_and_gradients_equal_the_plain_computation(post_norm, qkv_bias):
    fast = small(post_norm=post_norm, qkv_bias=qkv_bias, num_layers=3).double()
    plain = copy.deepcopy(fast)
    image = torch.randn(2, 1, 8, 12, 6, dtype=torch.float64)

    projection = plain.patch_embedding[1]
    tokens = nn.functional.conv3d(image, projection.weight.view(24, 1, 4, 4, 2), projection.bias, (4, 4, 2))
    tokens = tokens.flatten(2).mT + plain.positions.encoding.on_grid((2, 3, 3)).flatten(0, -2)
    tokens = torch.cat([plain.cls_token.expand(2, 1, 24), tokens], dim=1)
    for block in [*plain.blocks, plain.last_block]:
        tokens = torch_layer(block)(tokens)
    expected, actual = plain.head(plain.norm(tokens[:, 0])), fast(image)

    torch.testing.assert_close(actual, expected)
    expected.square().sum().backward()
    actual.square().sum().backward()
    for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize(
    "options", [{"encoding": name} for name in ENCODINGS] + [PHYSICAL, {"learn_scales": True}]
)
def test_pickles_scripts_and_uses_every_parameter(options):
    network = small(**options, patch_norm=True)
    inputs = torch.randn(2, 1, 8, 8, 8), torch.rand(2, 3) + 0.5
    output = network(*inputs)
    assert output.shape == (2, 3)
    assert torch.equal(pickle.loads(pickle.dumps(network))(*inputs), output)
    torch.testing.assert_close(torch.jit.script(network)(*inputs), output)
    output.square().sum().backward()
    assert [name for name, weight in network.named_parameters() if not weight.grad.any()] == []


@pytest.mark.parametrize("shape", [(9,), (9, 5), (3, 9, 5), (2, 3, 9, 5)])
def test_the_last_voxel_counts_whatever_the_size(shape):
    network = small(spatial_dims=len(shape), patch_size=4)
    image = torch.zeros(2, 1, *shape)
    image[1].view(-1)[-1] = 10
    first, second = network(image)
    assert not torch.allclose(first, second, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"encoding": "spe"}, {"encoding": "learnable"}, PHYSICAL])
def test_padding_a_batch_changes_no_output(options):
    network = small(**options, patch_norm=True)
    size, spacing = torch.tensor([[7, 12, 3], [13, 5, 8]]), torch.tensor([[1.0, 1, 5], [0.5, 2, 1]])
    batch = torch.full((2, 1, 17, 12, 9), torch.nan)
    alone = []
    for index, (x, y, z) in enumerate(size):
        batch[index, :, :x, :y, :z] = image = torch.randn(1, x, y, z)
        alone.append(network(image[None], spacing[index]))
    torch.testing.assert_close(network(batch, spacing, size), torch.cat(alone))


def codes(network, shape, spacing, origin=None):
    """The position code of each patch: the tokens of a blank image, less the projection's bias."""
    tokens, _ = network.embed(torch.zeros(1, 1, *shape), torch.tensor(spacing), None, origin)
    return tokens[0, 1:] - network.patch_embedding[1].bias


def test_one_physical_point_gets_one_code_at_any_spacing():
    network = small(**PHYSICAL, patch_size=(4, 4, 1))
    fine, coarse = codes(network, (4, 4, 9), [1.0, 1, 1]), codes(network, (4, 4, 3), [1.0, 1, 3])
    expected = network.positions(torch.tensor([[0.0, 0, -3], [0, 0, 0], [0, 0, 3]]))
    torch.testing.assert_close(coarse, expected)
    torch.testing.assert_close(fine[1::3], expected)
    dropped = codes(network, (4, 4, 2), [1.0, 1, 5], origin=torch.tensor([-1.5, -1.5, -4]))
    torch.testing.assert_close(dropped, fine[::5])


def test_training_keeps_real_tokens_with_their_own_positions():
    network = small(**PHYSICAL, train_tokens=8)
    size, spacing = torch.tensor([[8, 8, 4], [4, 8, 4]]), torch.ones(3)
    image = torch.randn(2, 1, 16, 16, 8)
    expected = network(image, spacing, size)
    assert network.train().embed(image, spacing, size, None)[0].shape == (2, 9, 24)
    torch.testing.assert_close(network(image, spacing, size), expected)
    assert not torch.equal(network(image, spacing), network(image, spacing))


def test_runs_under_autocast():
    network, image = small(), torch.randn(2, 1, 8, 8, 8)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        output = network(image)
    torch.testing.assert_close(output.float(), network(image), atol=0.05, rtol=0)


@pytest.mark.parametrize(
    "other",
    [{}, {**PHYSICAL, "encoding": "lfpe"}, {**PHYSICAL, "axes": ["time", "row", "column"], "scales": 0.1}],
)
def test_weights_from_another_frame_are_refused(other):
    with pytest.raises(InputError, match=r"for afpe on physical x \[mm\], y \[mm\], z \[mm\], but"):
        small(**other).load_state_dict(small(**PHYSICAL).state_dict())


@pytest.mark.parametrize("spacing", [None, torch.ones(2), torch.zeros(3), torch.full((1, 3), torch.nan)])
def test_physical_coordinates_need_a_real_spacing(spacing):
    with pytest.raises(InputError, match="pacing"):
        small(**PHYSICAL)(torch.zeros(1, 1, 8, 8, 8), spacing)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scales": "8 mm"}, "need coordinates 'physical'"),
        ({"coordinates": "physical"}, "needs scales"),
        ({"coordinates": "physical", "encoding": "learnable"}, "needs normalized"),
        ({"patch_size": (4, 4)}, "patch_size"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        small(**options)


def test_too_many_tokens_are_refused_before_any_work():
    sizes = {"patch_size": 2, "hidden_size": 6, "mlp_dim": 6, "num_layers": 1, "num_heads": 1}
    network = AFPEViT(img_size=128, **sizes)
    with pytest.raises(InputError, match="266,240 tokens, over the limit of 262,144"):
        network(torch.empty(1, 1, 128, 128, 129, device="meta"))
    with pytest.raises(InputError, match="274,625 tokens"):
        AFPEViT(img_size=129, **sizes)
