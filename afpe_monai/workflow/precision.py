"""Whether a run trains in bfloat16."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor, nn

from afpe_monai.workflow.distributed import rank

logger = logging.getLogger(__name__)

# Multiply-adds for one case. Below about this, converting can cost more than the products save.
LEAST_WORK = 10**8


@dataclass
class AutocastInferer(Inferer):
    """Run the network in bfloat16, which needs no gradient scaler.

    Args:
        amp: True for a GPU that has it; "auto" also for a large network on a CPU that has it; or "always".

    Attributes:
        bfloat16: The outcome, from the first batch on. A resumed run sets it beforehand.
    """

    amp: bool | str = False
    bfloat16: bool | None = field(default=None, init=False)
    _has_started: bool = field(default=False, init=False)

    def __call__(self, inputs: Tensor, network: Callable, *args: Any, **kwargs: Any) -> Tensor:
        with ExitStack() as stack:
            if not self._has_started:
                stack.enter_context(self._choosing(inputs, network))
            stack.enter_context(torch.autocast(inputs.device.type, torch.bfloat16, bool(self.bfloat16)))
            return network(inputs, *args, **kwargs).float()

    @contextmanager
    def _choosing(self, inputs: Tensor, network: Callable) -> Iterator[None]:
        """Around the first batch. Where the network's size decides, that batch measures it in float32."""
        self._has_started = True
        is_native, device = has_bfloat16(inputs.device), inputs.device.type.upper()
        parts = list(network.modules()) if isinstance(network, nn.Module) else []
        if self.amp != "auto" or not torch.is_grad_enabled():
            self._settle(self.amp == "always" or (bool(self.amp) and is_native and inputs.is_cuda))
        elif self.bfloat16 is not None:
            self._settle(self.bfloat16, "as this run did before")
        elif not (is_native and inputs.is_cpu):
            self._settle(is_native, f"since this {device} has {'it' if is_native else 'no bfloat16'}")
        elif any(isinstance(part, nn.Conv3d) for part in parts):
            self._settle(False, "since 3D convolutions in bfloat16 can give NaN on a CPU")
        else:
            with _counting_products(parts) as counts:
                yield
            if sum(counts) / len(inputs) >= LEAST_WORK:
                self._settle(True, "since this CPU has it, and the network is large enough to gain")
            else:
                self._settle(False, "since a network this small can be slower in bfloat16")
            return
        if self.bfloat16 and not is_native and rank() == 0:
            logger.warning("This %s only emulates bfloat16, which is slow. Give --amp False.", device)
        yield

    def _settle(self, bfloat16: bool, reason: str = "") -> None:
        self.bfloat16 = bfloat16
        if reason and rank() == 0:
            logger.info("Training in %s, %s.", "bfloat16" if bfloat16 else "float32", reason)


def has_bfloat16(device: torch.device) -> bool:
    """Natively. oneDNN's own answer includes emulation, which is five times slower than float32."""
    if device.type != "cpu":
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if hasattr(torch.cpu, "get_capabilities"):
        return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    return torch.cpu._is_avx512_bf16_supported()  # before torch 2.11


@contextmanager
def _counting_products(parts: list[nn.Module]) -> Iterator[list[int]]:
    """Yield a list that gets the multiply-adds of each call of a linear or convolution layer."""
    counts: list[int] = []

    def count(layer: Any, _: Any, output: Tensor) -> None:
        counts.append(output.numel() * layer.weight[0].numel())

    with ExitStack() as stack:
        for part in parts:
            if isinstance(part, nn.Linear | nn.Conv1d | nn.Conv2d):
                stack.enter_context(part.register_forward_hook(count))
        yield counts
