"""How much the members of an ensemble differ on a case."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from afpe_monai.networks.ensemble import Ensemble
from afpe_monai.tasks import Task


@contextmanager
def watch_members(network: nn.Module, task: Task, seen: list[np.ndarray]) -> Iterator[None]:
    """Append to `seen` for each sample that `network` predicts, if it is an ensemble."""
    seen.clear()
    if not isinstance(network, Ensemble):
        yield
        return
    thread = threading.get_ident()

    def record(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if threading.get_ident() == thread:  # A server's requests share the network.
            votes = inputs[0].detach().movedim(-1, 1)
            seen.extend(
                _count_voxels(own) if task.is_dense else task.activate(own).cpu().numpy() for own in votes
            )

    with network.votes.register_forward_pre_hook(record):
        yield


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
