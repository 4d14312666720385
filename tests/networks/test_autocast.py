import pytest
import torch

from afpe_monai import AFPEViT, FeretMLP
from afpe_monai.encodings import ENCODINGS

# "none" is left out: its features are zeros, which leave the next weights without a gradient.
OPTIONS = [{"encoding": name} for name in ENCODINGS if name != "none"] + [{"learn_scales": True}]


def parameters_without_gradient(network, inputs):
    with torch.autocast("cpu", torch.bfloat16):
        outputs = network.train()(inputs)
    outputs.float().square().sum().backward()
    return [name for name, each in network.named_parameters() if each.grad is None or not each.grad.any()]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_every_parameter_of_the_feret_network_learns(options):
    torch.manual_seed(0)
    network = FeretMLP(encoding_dim=24, hidden_size=16, **options)
    # More points than channels, so that the winners are found without autograd.
    assert parameters_without_gradient(network, 64 * torch.rand(3, 3, 100)) == []


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_every_parameter_of_the_transformer_learns(options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "mlp_dim": 24, "num_layers": 2, "num_heads": 2}
    network = AFPEViT(spatial_dims=2, img_size=8, patch_size=2, num_classes=2, **sizes, **options)
    assert parameters_without_gradient(network, torch.rand(3, 1, 8, 8)) == []
