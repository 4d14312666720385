"""What a network shows on the way to its answer: how its members differ, and how sure it is."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from afpe_monai.networks.ensemble import Ensemble
from afpe_monai.tasks import Task

SURE = 0.9


@contextmanager
def watch_members(network: nn.Module, task: Task, seen: list[np.ndarray]) -> Iterator[None]:
    """Append to `seen` for each sample that `network` predicts, if it is an ensemble."""

    def summarize(votes: Tensor) -> Iterator[np.ndarray]:
        for own in votes.movedim(-1, 1):
            yield _count_voxels(own) if task.is_dense else task.activate(own).cpu().numpy()

    with _watch(network.votes, summarize, seen) if isinstance(network, Ensemble) else nullcontext():
        yield


def watch_certainty(network: nn.Module, seen: list[np.ndarray]) -> AbstractContextManager[Any]:
    """Append to `seen` how many voxels a segmentation is sure of, and how many it gives any structure."""

    def summarize(logits: Tensor) -> Iterator[np.ndarray]:
        probability, labels = logits.softmax(dim=1).max(dim=1)
        yield np.array([int((probability[labels > 0] > SURE).sum()), int(labels.count_nonzero())])

    return _watch(network, summarize, seen)


def _watch(
    module: nn.Module, summarize: Callable[[Tensor], Iterator[np.ndarray]], seen: list[np.ndarray]
) -> AbstractContextManager[Any]:
    thread = threading.get_ident()
    seen.clear()

    def record(_: nn.Module, __: Any, output: Tensor) -> None:
        if threading.get_ident() == thread:  # A server's requests share the network.
            seen.extend(summarize(output.detach()))

    return module.register_forward_hook(record)


def disagreement(task: Task, samples: Sequence[np.ndarray]) -> np.ndarray:
    """For each output, the deviation of the members' predictions.

    For a structure it is the share, of the voxels that any member gives it, that not all of them do.
    """
    mean = np.mean(samples, axis=0)
    return (mean[1] - mean[0]) / mean[1].clip(1e-9) if task.is_dense else mean.std(axis=0, ddof=1)


def _count_voxels(logits: Tensor) -> np.ndarray:
    """From `(members, channels, *axes)`, the voxels of each structure by all members, and by any."""
    labels = logits.flatten(2).max(dim=1).indices
    has = torch.zeros_like(logits[0].flatten(1), dtype=torch.uint8).scatter_(0, labels, 1)
    agreed = labels[0][(labels == labels[0]).all(dim=0)].bincount(minlength=len(has))
    return torch.stack([agreed, has.sum(dim=1)])[:, 1:].cpu().numpy()
