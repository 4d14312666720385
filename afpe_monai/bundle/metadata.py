"""The metadata and the model card of a trained bundle."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import monai
import numpy as np
import torch

from afpe_monai.bundle.folder import METADATA_KEY, Bundle
from afpe_monai.bundle.references import as_plain_text
from afpe_monai.data.batches import collate
from afpe_monai.data.cases import Cohort
from afpe_monai.data.dataset import CachedCases
from afpe_monai.data.identity import table_digests
from afpe_monai.networks.patches import per_axis
from afpe_monai.tasks import Task
from afpe_monai.version import __version__
from afpe_monai.versioning import stamp


def describe_run(
    source: Bundle, cohort: Cohort, dataset: CachedCases, config: Mapping[str, Any], parent: Bundle | None
) -> dict[str, Any]:
    """The metadata of weights that are about to be trained on `cohort`, starting from those of `parent`."""
    data = "generated phantoms (SYNTHETIC)" if cohort.synthetic else cohort.name
    metadata = derive_metadata(source, cohort.task, cohort.name, f"Trained on {data}.")
    channels, backbone = config.get("channels"), config.get("backbone_config", {})
    _describe_input(
        metadata,
        collate([dataset.images(0)])["image"].shape[1:],
        channels if isinstance(channels, list) else (),
    )
    if cohort.task.is_dense:
        formats = metadata["network_data_format"]
        # Scans differ in size, and every network takes that of its training crops.
        crop = training_crop(config)
        formats["inputs"]["image"]["spatial_shape"] = formats["outputs"]["pred"]["spatial_shape"] = crop
    facts = {
        "cases": {split: len(cohort.splits[split]) for split in ("train", "val")},
        "target_range": cohort.task.target_range(dataset.labels().numpy()),
        "unlearned": list(map(as_plain_text, cohort.unlearned)),
        "intensity": config.get("intensity"),
        "backbone": {key: backbone[key] for key in ("name", "revision", "sha256") if backbone},
        "label_tables": table_digests(cohort),
        "weights_licence": (parent and parent.weights_licence)
        or (cohort.name == source.trained_on and source.weights_licence),
    }
    metadata[METADATA_KEY] |= {"synthetic": cohort.synthetic} | {
        name: fact for name, fact in facts.items() if fact
    }
    return metadata


def training_crop(config: Mapping[str, Any]) -> list[int]:
    """The size of what a segmentation's network sees in training."""
    return [*per_axis("image_size", config["image_size"], 2), config["slices"]][: config["spatial_dims"]]


def derive_metadata(source: Bundle, task: Task, trained_on: str, provenance: str) -> dict[str, Any]:
    """The source's metadata, without what it claims about its own weights."""
    metadata = copy.deepcopy(source.metadata)
    metadata.update(
        description=f"A {task.kind} model derived from {source.name}. {provenance}",
        data_source=provenance,
        changelog={metadata["version"]: provenance},
        eval_metrics={},
        monai_version=monai.__version__,
        pytorch_version=torch.__version__.split("+")[0],
        numpy_version=np.__version__,
    )
    metadata["required_packages_version"]["afpe-monai"] = __version__
    if task != source.task:
        metadata["task"] = f"Custom {task.kind} task"
    metadata["network_data_format"]["outputs"]["pred"].update(
        format="segmentation"
        if task.is_dense
        else "classification"
        if task.gives_probabilities
        else "regression",
        num_channels=len(task.channels),
        channel_def={str(index): as_plain_text(name) for index, name in enumerate(task.channels)},
    )
    metadata[METADATA_KEY] = {
        **stamp("metadata"),
        "task": task.kind,
        "trained_on": as_plain_text(trained_on),
    } | ({"task_options": task.options} if task.options else {})
    return metadata


def _describe_input(metadata: dict[str, Any], shape: Sequence[int], channels: Sequence[str]) -> None:
    """Record the `shape` of one sample, and the names of its `channels` if it has several scans."""
    image = metadata["network_data_format"]["inputs"]["image"]
    names = list(channels or image["channel_def"].values())
    names += [f"channel {index}" for index in range(len(names), shape[0])]
    named = {str(index): as_plain_text(name) for index, name in enumerate(names[: shape[0]])}
    image.update(num_channels=shape[0], spatial_shape=list(shape[1:]), channel_def=named)


def model_card(metadata: Mapping[str, Any]) -> str:
    outputs = metadata["network_data_format"]["outputs"]["pred"]["channel_def"].values()
    facts = "\n".join(f"    {line}" for line in [metadata["description"], f"Outputs: {', '.join(outputs)}"])
    if backbone := metadata[METADATA_KEY].get("backbone"):
        facts += f"\n    It holds weights of {backbone['name']}, whose licence applies to them."
    if terms := metadata[METADATA_KEY].get("weights_licence"):
        facts += f"\n    Its weights derive from data under {terms}, and so are under that licence too."
    return (
        f"# A model derived from {metadata['name']}\n\n{facts}\n\n"
        "The settings are in `configs/train.json`, and any validation scores in `configs/metadata.json`.\n\n"
        "`models/familiarity.pt`, if present, lets the model flag unfamiliar inputs. Like the weights, it "
        "derives from the patients in the training and validation data.\n\n"
        "This model is for research, not for diagnosis.\n"
    )
