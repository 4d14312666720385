import monai
import pytest
import torch

from afpe_monai import InputError
from afpe_monai.networks import AFPEUNet


def unet(spatial_dims=3, **options):
    torch.manual_seed(0)
    network = AFPEUNet(spatial_dims, 1, 3, features=(4, 8, 16), num_heads=2, **options).eval()
    for block in network.attention:
        block.gains.data.fill_(3)
    return network.requires_grad_(False)


def scan(*shape):
    return torch.randn(1, 1, *shape, generator=torch.Generator().manual_seed(1))


def test_it_is_among_monais_networks():
    assert monai.networks.nets.AFPEUNet is AFPEUNet


@pytest.mark.parametrize("shape", [(17, 30, 1), (8, 8, 23), (21, 13)])
def test_any_size_comes_back(shape):
    assert unet(len(shape))(scan(*shape), torch.ones(len(shape))).shape == (1, 3, *shape)


def test_an_image_is_a_stack_of_one_slice():
    image, flat, deep = scan(20, 24), unet(2), unet(3)
    expected = deep(image[..., None], torch.tensor([2.0, 3, 7]))[..., 0]
    torch.testing.assert_close(flat(image, torch.tensor([2.0, 3])), expected)


@pytest.mark.parametrize(("step", "num_layers", "mixes"), [(5, 2, True), (500, 2, False), (5, 0, False)])
def test_only_attention_mixes_slices_and_only_near_ones(step, num_layers, mixes):
    network, image, spacing = unet(num_layers=num_layers), scan(16, 16, 3), torch.tensor([1.0, 1, step])
    alone = network(image[..., 1:2], spacing)
    assert torch.allclose(network(image, spacing)[..., 1:2], alone, atol=1e-4) != mixes


def test_the_middle_of_a_crop_is_segmented_as_in_the_whole_scan():
    network, image, spacing = unet(), scan(16, 16, 60), torch.tensor([1.0, 1, 20])
    whole, crop = network(image, spacing), network(image[..., 30:51], spacing)
    torch.testing.assert_close(crop[..., 10], whole[..., 40], atol=1e-4, rtol=0)


def test_positions_need_a_spacing():
    with pytest.raises(InputError, match="spacing"):
        unet()(scan(8, 8, 2))
    stated = unet()(scan(8, 8, 2), torch.tensor([1.0, 2, 9]))
    torch.testing.assert_close(unet(nominal_spacing=[1, 2, 9])(scan(8, 8, 2)), stated)
    assert unet(encoding="none")(scan(8, 8, 2)).shape == stated.shape
