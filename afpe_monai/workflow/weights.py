"""Loading weights strictly, and fitting a network's head to the data that it is about to learn."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from torch import Tensor, nn

from afpe_monai.data.dataset import CachedCases
from afpe_monai.errors import InputError
from afpe_monai.files import load_tensors
from afpe_monai.tasks import Task
from afpe_monai.tasks.cells import class_key
from afpe_monai.workflow.bundle import Bundle

logger = logging.getLogger(__name__)


def load_weights(network: nn.Module, bundle: Bundle, device: torch.device | str = "cpu") -> nn.Module:
    """Give `network` exactly the weights of `bundle`, and return it on `device` in evaluation mode."""
    load_strictly(network, _read_weights(bundle), bundle.weights)
    return network.to(device).eval()


@dataclass
class WeightsLoader:
    """MONAI's `CheckpointLoader` for a bundle's weights, with the checks and messages of `load_weights`."""

    network: nn.Module
    bundle: Bundle

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._load)

    def _load(self) -> None:
        load_strictly(self.network, _read_weights(self.bundle), self.bundle.weights)


def load_strictly(network: nn.Module, weights: Mapping[str, Tensor], source: Path) -> None:
    wanted = network.state_dict()
    differences = [f"it lacks {name}" for name in wanted if name not in weights]
    differences += [f"it has an unknown {name}" for name in weights if name not in wanted]
    differences += [
        f"its {name} is {list(weights[name].shape)}, not {list(tensor.shape)}"
        for name, tensor in wanted.items()
        if name in weights and weights[name].shape != tensor.shape
    ]
    mend = "Use the settings that it was trained with."
    if differences:
        more = f", and {len(differences) - 1} more differences" if len(differences) > 1 else ""
        raise InputError(f"{source} does not fit the network: {differences[0]}{more}. {mend}")
    if "patch_voxels" in wanted and weights["patch_voxels"].tolist() != wanted["patch_voxels"].tolist():
        raise InputError(f"{source} is for patches of {weights['patch_voxels'].tolist()}. {mend}")
    try:
        network.load_state_dict(weights)
    except InputError as error:
        raise InputError(f"{source}: {error} {mend}") from error


def fit_to_data(
    network: Any,
    task: Task,
    dataset: CachedCases,
    finetune_from: str | Path | None = None,
    match_targets: bool = True,
    device: torch.device | str = "cpu",
) -> nn.Module:
    """Give `network` a head for `task`, and the weights of `finetune_from`, if any.

    A regression's bias starts at the mean target. With `match_targets` its weights are also scaled to the
    targets' spread, and a multi-label head starts at each label's prevalence.
    """
    network.head = _new_head(network.head.in_features, task, dataset.labels(), match_targets)
    if source := find_parent(finetune_from):
        weights = dict(_read_weights(source))
        known = [class_key(name) for name in source.task.outputs] if source.task.kind == task.kind else []
        if not (new := [name for name in task.outputs if class_key(name) not in known]):
            rows = [known.index(class_key(name)) for name in task.outputs]
            weights.update({key: value[rows] for key, value in weights.items() if key.startswith("head.")})
        else:
            logger.info(
                "%s has no %s output %r, so the head starts afresh.", finetune_from, task.kind, new[0]
            )
            weights.update(network.head.state_dict(prefix="head."))
        load_strictly(network, _with_own_scales(weights, network), source.weights)
    return network.to(device)


def find_parent(finetune_from: str | Path | None) -> Bundle | None:
    return None if finetune_from is None else Bundle.find(str(finetune_from).replace("::", "#"))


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


@torch.no_grad()
def _new_head(features: int, task: Task, targets: Tensor, match_targets: bool) -> nn.Linear:
    head = nn.Linear(features, len(task.outputs))
    task.start_head(head, targets, match_targets)
    return head


def _read_weights(bundle: Bundle) -> Mapping[str, Tensor]:
    if not bundle.weights.is_file():
        imports = (
            ", or use `afpe-monai import-checkpoint`"
            if bundle.name in ("chestx_afpe", "echonet_afpe")
            else ""
        )
        raise InputError(
            f"{bundle.root} has no weights (models/model.pt).\nTrain some with `python -m monai.bundle run "
            f"training --config_file {bundle.config('train')} --dataset_dir DATA --output_dir RUN`{imports}."
        )
    weights = load_tensors(bundle.weights)
    if not isinstance(weights, Mapping) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise InputError(f"{bundle.weights} is not a bare state dict. Save `network.state_dict()` there.")
    if not all(value.isfinite().all() for value in weights.values()):
        raise InputError(f"{bundle.weights} holds weights that are NaN or infinite. Train again.")
    return weights
