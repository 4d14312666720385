"""Handlers that steer training. Each goes by the step count, so that a resumed run repeats exactly."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.transforms import Randomizable
from torch import nn
from torch.optim import Optimizer

from afpe_monai.workflow.distributed import rank


def parameter_groups(network: nn.Module, scale_learning_rate: float) -> list[dict[str, Any]]:
    """The network's parameters, with learned scales apart: they get their own rate and no weight decay."""
    weights: list[nn.Parameter] = []
    scales: list[nn.Parameter] = []
    for name, parameter in network.named_parameters():
        (scales if name.endswith("log_gain") else weights).append(parameter)
    scale_group = {"params": scales, "lr": scale_learning_rate, "weight_decay": 0.0}
    return [{"params": weights}, scale_group] if scales else [{"params": weights}]


def split_batch(batch_size: int, samples_at_once: int) -> tuple[int, int]:
    """The size and number of the passes whose gradients add up to one batch."""
    passes = math.ceil(batch_size / samples_at_once)
    return math.ceil(batch_size / passes), passes


class Schedule:
    """Raise the learning rates linearly for `warmup_epochs`, then lower them.

    Args:
        decay: The factor for each further epoch, or "cosine" to reach zero with the last one.
    """

    def __init__(self, optimizer: Optimizer, warmup_epochs: float, decay: float | str) -> None:
        self.optimizer = optimizer
        self.peaks = [group["lr"] for group in optimizer.param_groups]
        self.warmup_epochs = warmup_epochs
        self.decay = decay

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_STARTED, self._set_rates)

    def factor(self, epochs_done: float, epochs: int) -> float:
        if epochs_done < self.warmup_epochs:
            return epochs_done / self.warmup_epochs
        after = epochs_done - self.warmup_epochs
        if self.decay == "cosine":
            return (1 + math.cos(math.pi * after / (epochs - self.warmup_epochs))) / 2
        return float(self.decay) ** math.floor(after)

    def _set_rates(self, engine: Any) -> None:
        factor = self.factor(
            (engine.state.iteration - 0.5) / engine.state.epoch_length, engine.state.max_epochs
        )
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * factor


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

    At a constant learning rate, scores swing widely from step to step; those of the average do not. With
    `epochs` 0, `network` is the trained network itself.
    """

    def __init__(self, trained: nn.Module, epochs: float) -> None:
        self.trained = trained
        self.epochs = epochs
        self.network = copy.deepcopy(trained) if epochs else trained

    def attach(self, engine: Engine) -> None:
        if self.epochs:
            engine.add_event_handler(Events.ITERATION_COMPLETED, self._update)

    @torch.no_grad()
    def _update(self, engine: Any) -> None:
        steps = min(engine.state.iteration, max(self.epochs * engine.state.epoch_length, 1))
        for average, weight in zip(self.network.parameters(), self.trained.parameters(), strict=True):
            average.lerp_(weight, 1 / steps)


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
