"""Fitting a network to the data that it is about to learn."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from afpe_monai.bundle.folder import METADATA_KEY, Bundle
from afpe_monai.bundle.metadata import training_crop
from afpe_monai.bundle.weights import load_strictly, read_weights
from afpe_monai.data.batches import collate, geometry_of
from afpe_monai.data.dataset import CachedCases
from afpe_monai.errors import InputError
from afpe_monai.networks.backbone import find_backbone
from afpe_monai.networks.base import Network
from afpe_monai.networks.plain import PlainNetwork, adapt
from afpe_monai.tasks import Task
from afpe_monai.tasks.cells import class_key
from afpe_monai.workflow.pretrained import start_backbone

if TYPE_CHECKING:
    from afpe_monai.workflow.run import TrainingRun

logger = logging.getLogger(__name__)


def fit_to_data(
    network: nn.Module,
    task: Task,
    dataset: CachedCases,
    finetune_from: str | Path | None = None,
    match_targets: bool = True,
    device: torch.device | str = "cpu",
    run: "TrainingRun | None" = None,
    backbone: str | Path | None = None,
) -> nn.Module:
    """Give `network` a head for `task`, and the weights of `finetune_from`, if any.

    A regression's bias starts at the mean target. With `match_targets` its weights are also scaled to the
    targets' spread, and a multi-label head starts at each label's prevalence. With `run`, a network whose
    config refers to `num_channels` or `num_outputs` is built again for the data's. A network with a
    pretrained backbone gets the weights of the hub name or folder `backbone`.
    """
    fitted = adapt(run.size_network(network, dataset) if run else network)
    fitted.reset_classifier(len(task.channels))
    if run and isinstance(fitted, PlainNetwork):
        _try_out(fitted, task, dataset, training_crop(run.config) if task.is_dense else [])
    head = fitted.get_classifier()
    if head is not None and head.bias is not None and head.out_features == len(task.outputs):
        with torch.no_grad():
            task.start_head(head, dataset.labels(), match_targets)
    parent = Bundle.find_parent(finetune_from)
    if pretrained := find_backbone(fitted):
        start_backbone(pretrained, backbone, parent)
    if parent:
        _take_over(fitted, task, parent)
    return fitted.to(device)


def _try_out(network: PlainNetwork, task: Task, dataset: CachedCases, crop: list[int]) -> None:
    """Say in one line why a network from elsewhere does not fit, or what it goes without."""
    name, batch = type(network.module).__name__, collate([dataset[0]])
    image, geometry = batch["image"][(..., *map(slice, crop))], geometry_of(batch)
    with torch.no_grad():
        output = network.eval()(image, **geometry)
    if output.shape[1:] != (len(task.channels), *(image.shape[2:] if task.is_dense else ())):
        raise InputError(
            f"{name} gives {list(output.shape[1:])} values for a case, but the task has {len(task.channels)} "
            'outputs. In network_def, write "@num_outputs" for their number.'
        )
    if geometry and "spacing" not in network.geometry:
        logger.info("%s takes no spacing, so it sees voxels and not their size in mm.", name)


def _take_over(network: Network, task: Task, source: Bundle) -> None:
    if "members" in source.metadata[METADATA_KEY]:
        raise InputError(f"{source.root} is an ensemble. Fine-tune from the bundle of one of its folds.")
    weights, own = dict(read_weights(source)), network.state_dict(keep_vars=True)
    head = (_last_convolution(network, task) if task.is_dense else network.get_classifier()) or nn.Identity()
    head_keys = [key for key, value in own.items() if any(value is part for part in head.parameters())]
    known = [class_key(name) for name in source.task.channels] if source.task.kind == task.kind else []
    if new := [name for name in task.channels if class_key(name) not in known]:
        logger.info("%s has no %s output %r, so the head starts afresh.", source.root.name, task.kind, new[0])
        weights.update({key: own[key].detach() for key in head_keys})
    else:
        rows = [known.index(class_key(name)) for name in task.channels]
        weights.update({key: weights[key][rows] for key in head_keys if key in weights})
    load_strictly(network, _with_own_scales(weights, network), source.weights)


def _last_convolution(network: nn.Module, task: Task) -> nn.Module | None:
    """The layer that gives a segmentation's channels."""
    layers = [part for part in network.modules() if isinstance(part, nn.Conv2d | nn.Conv3d)]
    fitting = [
        layer for layer in layers if layer.out_channels == len(task.channels) and layer.bias is not None
    ]
    return next(reversed(fitting), None)


def _with_own_scales(weights: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """Keep the source's scales, which its other weights rely on, but tie the axes as `network` does."""
    for name, own in network.state_dict().items():
        prefix = name.removesuffix("ties")
        if name.endswith(".ties") and name in weights and weights[name].shape == own.shape:
            gain = (weights[name] @ weights[prefix + "log_gain"]).exp()
            for key in (prefix + "frequencies", prefix + "initial_scales"):
                weights[key] = weights[key] * gain
            weights[name], weights[prefix + "log_gain"] = own, torch.zeros_like(gain)
            logger.info("The scales come with the weights: %s.", weights[prefix + "initial_scales"].tolist())
    return weights
