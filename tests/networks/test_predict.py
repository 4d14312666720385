import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from afpe_monai import AFPESliceViT, AFPEUNet, AFPEViT, FeretMLP
from afpe_monai.networks.base import adapt
from afpe_monai.networks.ensemble import ensemble

BACKBONE = {"name": "tiny", "width": 8, "heads": 2, "patch": 4, "blocks": 4, "registers": 0, "mlp_dim": 8}
BACKBONE |= {"norm_eps": 1e-6, "mean": [0.5] * 3, "std": [0.5] * 3}
SMALL = {"hidden_size": 12, "mlp_dim": 8, "num_layers": 1, "num_heads": 2}
GEOMETRY = {"spacing": torch.tensor([[1.0, 1, 4], [2, 2, 5]]), "size": torch.tensor([[8, 8, 3], [6, 8, 2]])}
NETWORKS = {
    "vit": lambda: AFPEViT(patch_size=2, coordinates="physical", scales="9 mm", **SMALL),
    "slices": lambda: AFPESliceViT(BACKBONE, 8, **SMALL),
    "feret": lambda: FeretMLP(encoding_dim=12, hidden_size=8, rescale=True),
    "unet": lambda: AFPEUNet(3, 1, 3, features=(4, 8), num_heads=2),
    "plain": lambda: nn.Sequential(nn.AdaptiveAvgPool3d(2), nn.Flatten(), nn.Linear(8, 2)),
}


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_predict_gives_the_logits_what_enters_the_head_and_each_members_logits(name, count):
    network = NETWORKS[name]()
    image, geometry = (torch.rand(2, 3, 9), {}) if name == "feret" else (torch.rand(2, 1, 8, 8, 3), GEOMETRY)
    if count > 1:
        network = ensemble(network, count)
        network.temperatures[1] = 2
        for weight in network.members[1].parameters():
            weight += 0.1 * torch.randn_like(weight)
    network, entered = adapt(network).eval(), []
    output = network.predict(image, **geometry)
    if name != "plain":
        torch.testing.assert_close(torch.jit.script(network)(image, **geometry), output.logits)
    if head := network.get_classifier():
        head.register_forward_pre_hook(lambda _, inputs: entered.append(inputs[0]))
    pooled = []
    for level in (network.members[0] if count > 1 else network).down if name == "unet" else ():
        level.register_forward_hook(
            lambda *call: pooled.append(call[-1].unflatten(0, (2, 3)).mean((1, 3, 4)))
        )
    torch.testing.assert_close(output.logits, network(image, **geometry))
    torch.testing.assert_close(output.features, torch.cat(entered) if head else torch.cat(pooled, dim=1))
    if count > 1:
        first, second = (adapt(member)(image, **geometry) for member in network.members)
        torch.testing.assert_close(output.members, torch.stack([first, second / 2], dim=-1))
    else:
        assert output.members is None


def test_threads_that_share_any_module_get_their_own_features():
    together = threading.Barrier(2, timeout=60)

    class Meet(nn.Module):
        def forward(self, image):
            together.wait()
            return image

    network, images = adapt(nn.Sequential(Meet(), nn.Linear(3, 2), Meet())), list(torch.rand(2, 4, 3))
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close([output.features for output in pool.map(network.predict, images)], images)


def test_parameter_groups_part_the_parameters_that_learn():
    network = AFPESliceViT(BACKBONE, 8, train_blocks=1, learn_scales=True, scales=1, **SMALL)
    unet = NETWORKS["unet"]()
    for owner, prefixes in (
        (network, {"scales": "positions.", "backbone": "backbone.blocks.2."}),
        (unet, {"attention": "attention."}),
    ):
        names = {parameter: name for name, parameter in owner.named_parameters() if parameter.requires_grad}
        expected = {"scales": [], "backbone": [], "attention": []}
        expected |= {key: [n for n in names.values() if n.startswith(at)] for key, at in prefixes.items()}
        expected["weights"] = [n for n in names.values() if not n.startswith(tuple(prefixes.values()))]
        assert all(expected[key] for key in prefixes)
        assert {key: [names[p] for p in group] for key, group in owner.parameter_groups().items()} == expected
