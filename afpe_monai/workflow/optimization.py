"""Handlers that steer training. Each goes by the step count, so that a resumed run repeats exactly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from ignite.handlers import ParamScheduler
from monai.transforms import Randomizable
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from afpe_monai.networks.backbone import find_backbone
from afpe_monai.networks.unet import AFPEUNet
from afpe_monai.workflow.distributed import rank


def parameter_groups(
    network: nn.Module,
    scale_learning_rate: float,
    backbone_learning_rate: float | None = None,
    attention_learning_rate: float | None = None,
) -> list[dict[str, Any]]:
    """The network's parameters. Learned scales and a backbone get their own rates, and no weight decay.

    With `attention_learning_rate`, so do the attention blocks of an `AFPEUNet`.
    """
    backbone = find_backbone(network)
    slower = set(backbone.parameters()) if backbone and backbone_learning_rate else set()
    slower_rate = backbone_learning_rate
    if attention_learning_rate and isinstance(network, AFPEUNet):
        slower, slower_rate = set(network.attention.parameters()), attention_learning_rate
    weights: list[nn.Parameter] = []
    scales: list[nn.Parameter] = []
    blocks: list[nn.Parameter] = []
    for name, parameter in network.named_parameters():
        if parameter not in slower:
            (scales if name.endswith("log_gain") else weights).append(parameter)
        elif parameter.requires_grad:
            blocks.append(parameter)
    apart = ((scales, scale_learning_rate), (blocks, slower_rate))
    return [
        {"params": weights},
        *({"params": own, "lr": rate, "weight_decay": 0.0} for own, rate in apart if own),
    ]


def split_batch(batch_size: int, samples_at_once: int) -> tuple[int, int]:
    """The size and number of the passes whose gradients add up to one batch."""
    passes = math.ceil(batch_size / samples_at_once)
    return math.ceil(batch_size / passes), passes


class Schedule(ParamScheduler):
    """Raise the learning rates linearly for `warmup_epochs`, then lower them.

    Args:
        decay: The factor for each further epoch, or "cosine" to reach zero with the last one.
    """

    def __init__(self, optimizer: Optimizer, warmup_epochs: float, decay: float | str) -> None:
        super().__init__(optimizer, "lr")
        self.peaks = [group["lr"] for group in optimizer.param_groups]
        self.warmup_epochs = warmup_epochs
        self.decay = decay
        self._factor = 1.0

    def attach(self, engine: Engine, event: Any = Events.ITERATION_STARTED) -> None:
        engine.add_event_handler(event, self._set_rates)

    def factor(self, epochs_done: float, epochs: int) -> float:
        if epochs_done < self.warmup_epochs:
            return epochs_done / self.warmup_epochs
        after = epochs_done - self.warmup_epochs
        if self.decay == "cosine":
            return (1 + math.cos(math.pi * after / (epochs - self.warmup_epochs))) / 2
        return float(self.decay) ** math.floor(after)

    def get_param(self) -> list[float]:
        return [peak * self._factor for peak in self.peaks]

    def _set_rates(self, engine: Any) -> None:
        state = engine.state
        self._factor = self.factor((state.iteration - 0.5) / state.epoch_length, state.max_epochs)
        self(engine)


@dataclass
class ClipGradients:
    """Limit the gradient's norm before each step of the trainer's optimiser. `None` leaves it alone."""

    max_norm: float | None

    def attach(self, engine: Engine) -> None:
        if self.max_norm is not None:
            engine.add_event_handler(Events.STARTED, self._hook)

    def _hook(self, engine: Any) -> None:
        def clip(*_: Any) -> None:
            nn.utils.clip_grad_norm_(engine.network.parameters(), self.max_norm or math.inf, foreach=True)

        engine.optimizer.register_step_pre_hook(clip)


class AverageWeights:
    """Keep in `network` an exponential moving average of the trained weights, over about `epochs` epochs.

    At a constant learning rate, scores swing widely from step to step; those of the average do not. Buffers,
    such as BatchNorm's, are averaged too. With `epochs` 0, `network` is the trained network itself.
    """

    def __init__(self, trained: nn.Module, epochs: float) -> None:
        self.trained = trained
        self.epochs = epochs
        self.network = trained
        self._share = 1.0
        if epochs:
            self._averaged = AveragedModel(trained, multi_avg_fn=self._blend, use_buffers=True)
            self._averaged.n_averaged.fill_(1)  # or its first update would discard a resumed average
            self.network = self._averaged.module
            for average, own in zip(self.network.parameters(), trained.parameters(), strict=True):
                if not own.requires_grad:  # as in a frozen backbone, which is then held once
                    average.data = own.data

    def attach(self, engine: Engine) -> None:
        if self.epochs:
            engine.add_event_handler(Events.ITERATION_COMPLETED, self._update)

    def _update(self, engine: Any) -> None:
        self._share = 1 / min(engine.state.iteration, max(self.epochs * engine.state.epoch_length, 1))
        self._averaged.update_parameters(self.trained)

    def _blend(self, averages: Sequence[Tensor], weights: Sequence[Tensor], _: Any) -> None:
        for average, weight in zip(averages, weights, strict=True):
            if average.is_set_to(weight):
                continue
            average.lerp_(weight, self._share) if average.is_floating_point() else average.copy_(weight)


@dataclass
class SeedEpochs:
    """Derive all randomness of an epoch from the seed, the epoch's number and the process's rank."""

    seed: int
    transform: Randomizable

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._reseed)

    def _reseed(self, engine: Engine) -> None:
        seeds = np.random.SeedSequence([self.seed, engine.state.epoch, rank()]).generate_state(2).tolist()
        torch.manual_seed(seeds[0])
        self.transform.set_random_state(seeds[1])
