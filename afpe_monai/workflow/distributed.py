"""Running under `torchrun`. In a single process each of these does nothing."""

import os
from collections.abc import Sized
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from afpe_monai.networks.base import PlainNetwork


def join_processes(device: torch.device | str) -> None:
    """Join the process group. On CUDA, each process then has a GPU of its own."""
    if "LOCAL_RANK" not in os.environ or distributed.is_initialized():
        return
    if on_gpus := torch.device(device).type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo")


def leave_processes() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def wait_for_all() -> None:
    if distributed.is_initialized():
        distributed.barrier()


def gather(item: Any) -> list[Any]:
    """Every process's `item`, in order of rank."""
    items = [item] * world_size()
    if distributed.is_initialized():
        distributed.all_gather_object(items, item)
    return items


def parallel(network: nn.Module) -> nn.Module:
    if not distributed.is_initialized():
        return network
    # MONAI's ViT, for one, holds layers that it never runs.
    return DistributedDataParallel(network, find_unused_parameters=isinstance(network, PlainNetwork))


def shard(dataset: Sized) -> range:
    """This process's share of the cases to score. `DistributedSampler` would count some of them twice."""
    if len(dataset) < world_size():
        return range(len(dataset))
    return range(len(dataset) * rank() // world_size(), len(dataset) * (rank() + 1) // world_size())
