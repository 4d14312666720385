"""What a training step is made of: the loss, the optimiser, its schedule, the precision and the EMA."""

import copy
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from afpe_monai.bundle.config import Config
from afpe_monai.errors import InputError
from afpe_monai.networks.base import Network
from afpe_monai.tasks import Multiclass, Segmentation, Task
from afpe_monai.tasks.segmentation import without_unlabelled

logger = logging.getLogger(__name__)

DIVERGED = "The loss is no longer finite, so training stops. Lower --learning_rate."
# Floating-point operations for one case. Below about this, converting to bfloat16 costs what it saves.
LEAST_FLOPS = 2 * 10**8


class TaskLoss(nn.Module):
    """The mean loss over the known targets. It stops a run whose loss is no longer finite.

    Args:
        task: What the network predicts.
        loss: Replaces the task's own. It gets one-hot targets, or class indices if it has `to_onehot_y`.
        class_weights: For the task's own loss: "balanced", or one number for each class.
        targets: Those of the training cases, which "balanced" counts.
    """

    weights: Tensor | None

    def __init__(
        self,
        task: Task,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        class_weights: str | Sequence[float] | None = None,
        targets: Any = (),
    ) -> None:
        super().__init__()
        self.task = task
        self.loss: Any = loss
        if class_weights is not None and loss is not None:
            raise InputError("class_weights needs the task's own loss. Give your loss its own weights.")
        if getattr(loss, "to_onehot_y", False) and not isinstance(task, Multiclass | Segmentation):
            raise InputError(
                f"to_onehot_y is for one class in each case, but the task is {task.kind}. Leave it out."
            )
        weights = (
            None if class_weights is None else task.class_weights(class_weights, np.asarray(targets, float))
        )
        self.register_buffer("weights", None if weights is None else torch.tensor(weights).float())

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        if self.task.is_dense:
            loss = (self.loss or self.task.losses)(*without_unlabelled(output, target)).mean()
        else:
            loss = self._mean_of_known(output, target)
        if loss.is_cpu and not loss.isfinite():  # A GPU's is checked after the epoch, so that no step waits.
            if self.loss is not None and target.isnan().any():
                raise InputError(
                    'Some labels are unknown. To leave them out, give the loss "reduction": "none".'
                )
            raise InputError(DIVERGED)
        return loss

    def _mean_of_known(self, output: Tensor, target: Tensor) -> Tensor:
        if self.loss is None:
            losses = self.task.losses(output, target.nan_to_num())
            if self.weights is not None:
                losses = self.task.weigh(losses, target.nan_to_num(), self.weights)
        elif getattr(self.loss, "to_onehot_y", False):
            losses = self.loss(output, target.argmax(dim=1, keepdim=True))
        else:
            is_elementwise = getattr(self.loss, "reduction", None) == "none"
            losses = self.loss(output, target.nan_to_num() if is_elementwise else target)
        if not losses.dim():
            return losses
        losses, known = losses.reshape(len(target), -1), ~target.isnan()
        counted = known if losses.shape == known.shape else known.all(dim=1, keepdim=True).expand_as(losses)
        return (losses * counted).sum() / counted.sum().clamp(min=1)


def build_optimizer(config: Config, network: Network) -> torch.optim.Optimizer:
    """The config's `optimizer`. Scales, a backbone and attention get their own rates, and no decay."""
    settings, groups = config.settings, network.parameter_groups()
    rates = {
        "scales": settings.scale_learning_rate,
        "backbone": settings.backbone_learning_rate,
        "attention": settings.learning_rate / 4,
    }
    apart = [
        {"params": groups[name], "lr": rate, "weight_decay": 0.0}
        for name, rate in rates.items()
        if groups[name]
    ]
    config.bind({"parameters": lambda: [{"params": groups["weights"]}, *apart]})
    arguments = {"params": "$@parameters()", "lr": "@learning_rate", "weight_decay": "@weight_decay"}
    config.parser["optimizer"] = arguments | config.items["optimizer"]
    return config.build("optimizer")


def schedule(epochs_done: float, epochs: int, warmup: float, decay: float | str) -> float:
    """The share of the peak learning rate. `warmup` and `decay` are the settings of those names."""
    warmup = warmup * epochs if warmup < 1 else warmup
    if epochs_done < warmup:
        return epochs_done / warmup
    if decay == "cosine":
        return (1 + math.cos(math.pi * (epochs_done - warmup) / (epochs - warmup))) / 2
    return float(decay) ** math.floor(epochs_done - warmup)


class MovingAverage:
    """An exponential moving average (EMA) of a network's weights and buffers, over about `steps` steps.

    At a constant learning rate, scores swing widely from step to step; those of the average do not.

    Attributes:
        network: The average. With `steps` 0, the trained network itself.
    """

    def __init__(self, trained: Network, steps: float) -> None:
        self.trained, self.steps = trained, steps
        frozen = {id(weight): weight for weight in trained.parameters() if not weight.requires_grad}
        self.network = copy.deepcopy(trained, frozen) if steps else trained

    @torch.no_grad()
    def update(self, step: int) -> None:
        share = 1 / min(step, max(self.steps, 1))
        tensors = ([*each.parameters(), *each.buffers()] for each in (self.network, self.trained))
        for average, own in zip(*tensors, strict=True) if self.steps else ():
            if average is not own:
                average.lerp_(own, share) if average.is_floating_point() else average.copy_(own)


class Precision:
    """The floating-point type that a network trains in, by the setting `amp`.

    Attributes:
        dtype: `None` until the first step has shown whether the network is large enough to gain.
        scaler: Keeps float16's gradients from underflowing. With any other type it does nothing.
    """

    def __init__(self, amp: bool | str, device: torch.device, network: nn.Module) -> None:
        self.amp, self.device = amp, device
        self.dtype: torch.dtype | None = torch.float32
        is_native = has_bfloat16(device)
        if amp == "always":
            self._insist_on_bfloat16()
        elif amp and device.type == "cuda":
            self.dtype = torch.bfloat16 if is_native else torch.float16
        # On a CPU, 3D convolutions in bfloat16 can give NaN.
        elif (
            amp == "auto" and is_native and not any(isinstance(part, nn.Conv3d) for part in network.modules())
        ):
            self.dtype = None
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)

    @contextmanager
    def autocast(self, cases: int) -> Iterator[None]:
        if self.dtype is None:
            with FlopCounterMode(display=False) as counter:
                yield
            self.dtype = torch.bfloat16 if counter.get_total_flops() / cases >= LEAST_FLOPS else torch.float32
            logger.info("Training in %s.", str(self.dtype).removeprefix("torch."))
        elif self.dtype == torch.float32:
            yield
        else:
            with torch.autocast(self.device.type, self.dtype):
                yield

    def state_dict(self) -> dict[str, Any]:
        return {"bfloat16": self.dtype == torch.bfloat16, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """With "auto", a resumed run keeps its precision on any CPU."""
        if self.amp == "auto" and self.device.type == "cpu" and state.get("bfloat16") is not None:
            self.dtype = torch.float32
            if state["bfloat16"]:
                self._insist_on_bfloat16()
        if state.get("scaler"):
            self.scaler.load_state_dict(state["scaler"])

    def _insist_on_bfloat16(self) -> None:
        self.dtype = torch.bfloat16
        if not has_bfloat16(self.device):
            device = self.device.type.upper()
            logger.warning("This %s only emulates bfloat16, which is slow. Give --amp False.", device)


def has_bfloat16(device: torch.device) -> bool:
    """Natively. oneDNN's own answer includes emulation, which is five times slower than float32."""
    if device.type != "cpu":
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if hasattr(torch.cpu, "get_capabilities"):
        return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    return torch.cpu._is_avx512_bf16_supported()  # before torch 2.11
