"""A linear layer that takes the faster of PyTorch's two libraries for float32."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

LEAST_WIDTH = 256


class Linear(nn.Linear):
    """`nn.Linear`. Without gradients, a wide one runs through oneDNN where MKL leaves AVX-512 unused."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch with this one test)
            if _suits_onednn(input, self.weight):
                return torch.ops.mkldnn._linear_pointwise(input, self.weight, self.bias, "none", [], "")
        return functional.linear(input, self.weight, self.bias)


def _suits_onednn(input: Tensor, weight: Tensor) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    is_plain = type(input) is Tensor and input.is_cpu and input.dtype == weight.dtype == torch.float32
    is_wide = min(weight.shape) >= LEAST_WIDTH
    return is_plain and is_wide and not torch.is_autocast_enabled("cpu") and mkl_is_slow()


@cache
def mkl_is_slow() -> bool:
    """It uses AVX-512 on Intel's CPUs alone."""
    cpu: dict = getattr(torch.cpu, "get_capabilities", dict)()  # from torch 2.11
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and "AMD" in cpu.get("cpu_name", "") and bool(cpu.get("avx512_f"))
