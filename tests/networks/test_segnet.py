import math

import pytest
import torch
from monai.bundle import ConfigParser
from monai.networks import blocks, nets
from scipy.integrate import quad
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from afpe_monai import InputError
from afpe_monai.networks.blocks import APART, AFPEConv
from afpe_monai.networks.segnet import AFPESegNet


def segnet(spatial_dims=3, **options):
    torch.manual_seed(0)
    network = AFPESegNet(spatial_dims, 1, 3, **{"features": (4, 8, 8)} | options).eval()
    for name, weight in network.named_parameters():
        if "across" in name:
            weight.data *= 5
    return network.requires_grad_(False)


def scan(*shape, batch=1):
    return torch.randn(batch, 1, *shape, generator=torch.Generator().manual_seed(1))


def uneven(slices):
    return (0.5 + 4 * torch.rand(1, slices, generator=torch.Generator().manual_seed(2))).cumsum(1)


def test_the_kernel_is_the_integral_of_its_formula():
    layer, values = AFPEConv(1, 1, radius=5.0), [1.0, -2, 4, 3]
    nn.init.constant_(layer.odd.weight, 2)
    nn.init.constant_(layer.even.weight, 3 * math.pi / 2)
    positions, borders = [0.0, 1, 4, 11], [-99, 0.5, 2.5, 7.5, 99]

    def kernel(u):
        return (1 + math.cos(u)) / 2 * (2 * math.sin(u) + 3 * (1 - math.cos(u)))

    def integral(centre):
        ends = [math.pi * min(max((border - centre) / 5, -1), 1) for border in borders]
        return sum(value * quad(kernel, *ends[j : j + 2])[0] for j, value in enumerate(values))

    found = layer(torch.tensor(values).view(1, 1, 1, 1, 4), torch.tensor([positions]))
    assert found.flatten().tolist() == pytest.approx([integral(z) for z in positions], abs=1e-4)


def test_a_thick_slice_counts_as_the_thin_ones_that_it_covers():
    layer, thick = AFPEConv(1, 2, radius=7.0), scan(2, 2, 6)
    thin = layer(thick.repeat_interleave(3, -1), torch.arange(18.0)[None])
    torch.testing.assert_close(layer(thick, 3 * torch.arange(6.0)[None]), thin[..., 1::3])


@pytest.mark.parametrize("mixing", ["kernel", "index"])
def test_the_band_equals_the_dense_product(mixing):
    network, image = segnet(mixing=mixing), scan(5, 4, 150, batch=2)
    positions = torch.cat([uneven(150), uneven(150) / 3])
    banded = network(image, positions=positions)
    for part in network.modules():
        if isinstance(part, AFPEConv):
            part.block = 150
    torch.testing.assert_close(banded, network(image, positions=positions))


def test_the_cost_is_in_line_with_the_slices():
    def operations(slices):
        with FlopCounterMode(display=False) as counter:
            AFPEConv(1, 1, 4.0)(scan(2, 2, slices), torch.arange(float(slices))[None])
        return counter.get_total_flops()

    assert operations(2560) < 4.1 * operations(640)


@pytest.mark.parametrize("shape", [(17, 30, 1), (8, 8, 23), (21, 13)])
def test_any_size_comes_back_from_the_image_alone(shape):
    assert segnet(len(shape))(scan(*shape)).shape == (1, 3, *shape)


def test_odd_sides_are_padded_as_a_crop_is():
    network, image = segnet(), scan(9, 6, 3)
    padded = nn.functional.pad(image, [0, 0, 0, 2, 0, 3])
    torch.testing.assert_close(network(image), network(padded)[:, :, :9, :6])


def test_positions_come_from_the_spacing_and_only_offsets_count():
    network, image, steps = segnet(slice_step=2), scan(8, 8, 5), torch.arange(5.0)[None]
    stated = network(image, torch.tensor([1.0, 1, 3]))
    torch.testing.assert_close(network(image, positions=3 * steps - 400), stated)
    torch.testing.assert_close(network(image, positions=-3 * steps), stated)
    torch.testing.assert_close(network(image), network(image, positions=2 * steps))
    assert not torch.allclose(network(image), stated, atol=1e-3)


@pytest.mark.parametrize("positions", [[0, 2, 1], [0, 1, 1], [0, 1, math.inf], [0, 1]])
def test_disordered_positions_are_refused(positions):
    with pytest.raises(InputError, match="position"):
        segnet()(scan(8, 8, 3), positions=torch.tensor([positions]).float())


@pytest.mark.parametrize("mixing", ["kernel", "index"])
def test_padding_and_other_stacks_change_nothing(mixing):
    network, image = segnet(mixing=mixing), scan(8, 8, 7)
    alone = network(image[..., :4])
    torch.testing.assert_close(network(image, size=torch.tensor([[8, 8, 4]]))[..., :4], alone)
    positions = torch.arange(7.0) + APART * (torch.arange(7) >= 4)
    torch.testing.assert_close(network(image, positions=positions[None])[..., :4], alone)


def test_the_controls_ignore_the_spacing_or_the_other_slices():
    image, by_index, flat = scan(8, 8, 3), segnet(mixing="index"), segnet(mixing="none")
    assert torch.equal(by_index(image, positions=uneven(3)), by_index(image))
    assert not torch.allclose(by_index(image)[..., 1], by_index(image[..., 1]), atol=1e-3)
    torch.testing.assert_close(flat(image)[..., 1], flat(image[..., 1]))


def test_with_thick_slices_the_fine_levels_stay_2d():
    network = segnet(features=(4,) * 5, pixel_size=1.5, slice_step=10)
    assert [block.across is not None for block in network.down] == [False, False, True, True, True]


@pytest.mark.parametrize("mixing", ["kernel", "index", "none"])
def test_the_halo_is_just_what_a_slice_depends_on(mixing):
    network, positions = segnet(features=(8, 8), mixing=mixing), 2.0 * torch.arange(41)[None]
    halo, image = network.halo(41, positions=positions), scan(8, 8, 41).requires_grad_()
    network(image, positions=positions)[..., 20].sum().backward()
    assert image.grad.abs().sum((0, 1, 2, 3)).nonzero().flatten().tolist() == [*range(20 - halo, 21 + halo)]


@pytest.mark.parametrize(("mixing", "waiting"), [("kernel", 0), ("kernel", 1e9), ("index", 0), ("none", 1e9)])
def test_slabs_equal_the_whole(mixing, waiting, monkeypatch):
    monkeypatch.setattr("afpe_monai.networks.segnet.MOST_VOXELS_WAITING", waiting)
    network, image, positions = segnet(mixing=mixing), scan(9, 7, 70), uneven(70)
    whole = network(image, positions=positions)
    for depth in (1, 4, 100):
        slabs = network.stream(image[0], positions=positions, depth=depth)
        torch.testing.assert_close(torch.cat(list(slabs), -1), whole[0])
    halo = network.halo(70, positions=positions)
    slab = slice(33 - halo, 36 + halo)
    assert halo < 25
    logits = network(image[..., slab], positions=positions[:, slab])
    torch.testing.assert_close(logits[..., halo : halo + 3], whole[..., 33:36])


def test_a_stream_reads_no_further_than_the_halo():
    network, read = segnet(), []
    network.down[0].first.register_forward_pre_hook(lambda _, slab: read.append(slab))
    next(network.stream(scan(4, 4, 500)[0], depth=1))
    assert len(read) == network.halo(500) + 1


@pytest.mark.parametrize("mixing", ["kernel", "index"])
def test_it_scripts(mixing):
    network, image, spacing = (
        segnet(mixing=mixing, features=(4, 8)),
        scan(9, 7, 70),
        torch.tensor([1.0, 1, 2]),
    )
    scripted = torch.jit.script(network)
    torch.testing.assert_close(scripted(image), network(image))
    torch.testing.assert_close(scripted(image, spacing), network(image, spacing))


@pytest.mark.slow
def test_onnx_takes_other_sizes_and_spacings(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    network = segnet(features=(4, 8))
    example, trial = (network.example_inputs([1], variant) for variant in (0, 1))
    trial["image"] = scan(11, 14, 70, batch=3)
    free = {"image": {0: "batch", 2: "rows", 3: "columns", 4: "slices"}, "spacing": {0: "batch"}}
    torch.onnx.export(network, (), tmp_path / "net.onnx", kwargs=example, dynamic_shapes=free, dynamo=True)
    session = runtime.InferenceSession(tmp_path / "net.onnx")
    (found,) = session.run(None, {name: value.numpy() for name, value in trial.items()})
    torch.testing.assert_close(torch.from_numpy(found), network(**trial), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_it_compiles_to_one_graph():
    network, image, positions = segnet().train(), scan(8, 8, 4), torch.tensor([[0.0, 1, 3, 4]])
    compiled = torch.compile(network, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(image, positions=positions), network(image, positions=positions))


def test_the_network_and_its_layer_are_in_monais_namespace():
    assert (nets.AFPESegNet, blocks.AFPEConv) == (AFPESegNet, AFPEConv)
    layer = {"_target_": "AFPEConv", "in_channels": 1, "out_channels": 2, "radius": 3}
    assert ConfigParser({"layer": layer}).get_parsed_content("layer").radius == 3


def test_a_stream_pools_the_features_of_the_whole_stack():
    network, image, pooled = segnet(), scan(8, 8, 9), []
    assert len(list(network.stream(image[0], depth=2, pooled=pooled))) == 5
    features = torch.cat(pooled, dim=1).mean(dim=0)
    torch.testing.assert_close(features, network.predict(image).features[0])
