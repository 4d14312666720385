"""The paper's networks beside the same sizes built from stock MONAI, with every token kept."""

import copy
from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import fire
import torch
from common import DEVICE, SETUPS, Setup, inference_step, print_header, print_row, race, training_step
from monai.networks.blocks import SABlock
from monai.networks.nets import ViT
from torch import Tensor, nn
from torch.profiler import profile
from torch.utils import flop_counter

from afpe_monai.workflow.optimization import Precision

SIDE = 2048
ATEN = torch.ops.aten
# Torch's counter lacks the CPU's fused attention: two products forward, and four backward.
CPU_ATTENTION = {
    ATEN._scaled_dot_product_flash_attention_for_cpu: (
        lambda query, key, value, *_, **__: flop_counter.sdpa_flop_count(query, key, value)
    ),
    ATEN._scaled_dot_product_flash_attention_for_cpu_backward: (
        lambda _gradient, query, key, value, *_, **__: 2 * flop_counter.sdpa_flop_count(query, key, value)
    ),
}


class StockViT(nn.Module):
    """MONAI's `ViT` with the sizes and dropout of ours. Like ours, it drops no attention weights."""

    def __init__(self, setup: Setup, flash: bool) -> None:
        super().__init__()
        ours, shape = setup.network(), setup.batch_shape[2:]
        block, width = ours.last_block, ours.head.in_features
        heads, dropout, bias = block.attn.num_heads, block.dropout.p, block.attn.qkv.bias is not None
        self.vit = ViT(
            *(1, shape, ours.patch_size, width, block.linear1.out_features, len(ours.blocks) + 1, heads),
            pos_embed_type="fourier" if width % 6 == 0 else "learnable",
            classification=True,
            num_classes=ours.head.out_features,
            dropout_rate=dropout,
            spatial_dims=len(shape),
            post_activation=None,
        )
        # `ViT` passes on neither the heads' size nor the choice of attention.
        for stock in self.vit.blocks:
            stock.attn = SABlock(
                width, heads, 0, bias, dim_head=block.attn.dim_head, use_flash_attention=flash
            )
            stock.attn.drop_output = nn.Dropout(dropout)

    def forward(self, image: Tensor) -> Tensor:
        return self.vit(image)[0]


def contenders(setup: Setup) -> dict[str, nn.Module]:
    ours = setup.network()
    if setup.bundle != "feret_mlp":
        return {"ours": ours, "MONAI": StockViT(setup, False), "MONAI flash": StockViT(setup, True)}
    plain = copy.deepcopy(ours)
    plain.forward_features = lambda points: plain.linear2(plain._hidden(points)).relu().max(dim=1).values
    return {"ours": ours, "plain": plain}


def trace(step: Callable[[], Any]) -> tuple[float, str]:
    """The most megabytes that `step` holds at once, and the operators that take the most time."""
    with profile(profile_memory=True) as profiler:
        step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    times: Counter[str] = Counter()
    for event in profiler.key_averages():
        name = event.key.removeprefix("aten::")
        kind = "attention" if "attention" in name else "products" if name.endswith("mm") else name
        times[kind] += event.self_device_time_total if DEVICE == "cuda" else event.self_cpu_time_total
    return peak / 1e6, ", ".join(f"{kind} {time / times.total():.0%}" for kind, time in times.most_common(3))


def count_flops(step: Callable[[], Any]) -> int:
    with flop_counter.FlopCounterMode(display=False, custom_mapping=CPU_ATTENTION) as counter:
        step()
    return counter.get_total_flops()


def fastest_product() -> Callable[[], Tensor]:
    """A large matrix product, by the best of the ways that this device has."""
    square = torch.randn(SIDE, SIDE, device=DEVICE)
    halved = square.bfloat16()
    ways = {"float32": lambda: square @ square, "bfloat16": lambda: halved @ halved}
    if DEVICE == "cpu" and torch.backends.mkldnn.is_available():
        ways["float32, oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(
            square, square, None, "none", [], ""
        )
    rates = {way: round(2 * SIDE**3 / time / 1e9) for way, time in race(ways, 15).items()}
    print(f"A product of two {SIDE}² matrices, GFLOP/s: {rates}")
    return ways[max(rates, key=rates.__getitem__)]


def training_steps(networks: dict[str, nn.Module], batch: Tensor) -> dict[str, Callable[[], None]]:
    """Ours as by default, and the others in float32. Where that differs, each also in the other precision."""
    probe = Precision("auto", batch.device, networks["ours"])
    with probe.autocast(len(batch)):
        networks["ours"].train()(batch)
    steps = {label: training_step(network, batch) for label, network in networks.items()}
    if probe.dtype == torch.bfloat16:
        rival = list(networks)[-1]
        steps |= {"ours": training_step(networks["ours"], batch, "always"), "ours, float32": steps["ours"]}
        steps[f"{rival}, bfloat16"] = training_step(networks[rival], batch, "always")
    return steps


def main(*names: str, rounds: int = 3) -> None:
    product = fastest_product()
    print_header(
        "Network", "Built from", "Training, ms", "Inference, ms", "Memory, MB", "Of that rate", "Time"
    )
    for name in names or SETUPS:
        batch = SETUPS[name].batch()
        networks = {label: network.to(DEVICE) for label, network in contenders(SETUPS[name]).items()}
        steps = training_steps(networks, batch)
        laps = rounds * (20 if name == "feret" else 1)
        training = race(steps | {"product": product}, laps)
        peak_rate = 2 * SIDE**3 / training["product"]
        inference = race({label: inference_step(net, batch) for label, net in networks.items()}, laps)
        for label, step in steps.items():
            timings = [
                f"{1e3 * times[label] / len(batch):,.1f} ({times[label] / times['ours']:.2f}×)"
                if label in times
                else ""
                for times in (training, inference)
            ]
            memory, shares = trace(step)
            rate = count_flops(step) / training[label] / peak_rate
            print_row([name, label, *timings, f"{memory:,.0f}", f"{rate:.0%}", shares])


if __name__ == "__main__":
    fire.Fire(main)
