"""What the benchmarks share: the paper's networks, a clock and a table."""

import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from afpe_monai.bundle.config import Config, resolve
from afpe_monai.bundle.folder import Bundle
from afpe_monai.workflow.optimization import Precision

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def config_of(name: str, overlay: str | None, **settings: Any) -> Config:
    bundle = Bundle.find(name)
    return resolve(bundle, [bundle.config(overlay)] if overlay else [], settings)


class Setup(NamedTuple):
    bundle: str
    batch_shape: tuple[int, ...]
    anisotropy: int = 1

    def config(self) -> Config:
        thinned = {"anisotropy": self.anisotropy} if self.anisotropy > 1 else {}
        return config_of(self.bundle, "paper", colour=False, **thinned)

    def network(self) -> Any:
        return self.config().build("network_def").to(DEVICE)

    def batch(self) -> Tensor:
        return torch.rand(self.batch_shape, device=DEVICE)


SETUPS = {
    "organ64": Setup("organ3d_afpe", (2, 1, 64, 64, 64)),
    "organ8": Setup("organ3d_afpe", (2, 1, 64, 64, 8), anisotropy=8),
    "echonet": Setup("echonet_afpe", (1, 1, 16, 112, 112)),
    "chestx": Setup("chestx_afpe", (8, 1, 224, 224)),
    "feret": Setup("feret_mlp", (8, 3, 1377)),
}


def training_step(network: nn.Module, batch: Tensor, amp: bool | str = False) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)
    precision = Precision(amp, batch.device, network)

    def step() -> None:
        with precision.autocast(len(batch)):
            output = network.train()(batch)
        output.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def inference_step(network: nn.Module, batch: Tensor) -> Callable[[], Tensor]:
    return torch.inference_mode()(lambda: network.eval()(batch))


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def race(contenders: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Each one's median seconds. They take turns, so that drift hits all alike; one round is warm-up."""
    laps = [{name: seconds(work) for name, work in contenders.items()} for _ in range(rounds + 1)]
    return {name: median(lap[name] for lap in laps[1:]) for name in contenders}


def print_header(*columns: str) -> None:
    print(f"\n{DEVICE}, {torch.get_num_threads()} thread(s), torch {torch.__version__}\n")
    print_row(columns)
    print("|" + "---|" * len(columns))


def print_row(cells: Sequence[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
