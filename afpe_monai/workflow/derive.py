"""Deriving a trained bundle's files from those of the bundle that was run."""

import copy
import json
import re
import shutil
from collections.abc import Mapping
from typing import Any

import monai
import numpy as np
import torch
from monai.bundle import ConfigParser

from afpe_monai.data.batches import collate
from afpe_monai.data.cases import Cohort
from afpe_monai.data.dataset import CachedCases
from afpe_monai.files import atomic_path, read_json, write_json, write_text
from afpe_monai.tasks import Task
from afpe_monai.version import __version__
from afpe_monai.workflow.bundle import FORMAT_VERSION, METADATA_KEY, Bundle, as_plain_text
from afpe_monai.workflow.settings import is_computed

# The parts that train.json and inference.json have in common, with the settings that they refer to.
SHARED_PARTS = ("network_def", "reading", "sampling", "postprocessing_limits")
COPIED_FILES = ("LICENSE", "configs/logging.conf", "configs/evaluate.json", "configs/multi_gpu_train.json")


def describe_run(source: Bundle, cohort: Cohort, dataset: CachedCases) -> dict[str, Any]:
    """The metadata of weights that are about to be trained on `cohort`."""
    data = "generated phantoms (SYNTHETIC)" if cohort.synthetic else cohort.name
    metadata = derive_metadata(source, cohort.task, cohort.name, f"Trained on {data}.")
    _, channels, *shape = collate([dataset[0]])["image"].shape
    image = metadata["network_data_format"]["inputs"]["image"]
    names = dict(list(image["channel_def"].items())[:channels])
    image.update(num_channels=channels, spatial_shape=shape, channel_def=names)
    metadata[METADATA_KEY]["synthetic"] = cohort.synthetic
    if target_range := cohort.task.target_range(dataset.labels().numpy()):
        metadata[METADATA_KEY]["target_range"] = target_range
    return metadata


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
        format="classification" if task.gives_probabilities else "regression",
        num_channels=len(task.outputs),
        channel_def={str(index): as_plain_text(name) for index, name in enumerate(task.outputs)},
    )
    metadata[METADATA_KEY] = {
        "format_version": FORMAT_VERSION,
        "task": task.kind,
        "trained_on": as_plain_text(trained_on),
    }
    return metadata


def write_bundle(
    source: Bundle, output: Bundle, config: Mapping[str, Any], metadata: Mapping[str, Any]
) -> None:
    """Write all of a bundle but its weights. `config` becomes its train.json."""
    write_json(output.config("metadata"), metadata)
    write_json(output.config("train"), config)
    write_json(output.config("inference"), _inference_config(read_json(source.config("inference")), config))
    write_text(output.root / "docs" / "README.md", _model_card(metadata))
    for name in COPIED_FILES:
        if (source.root / name).is_file():
            with atomic_path(output.root / name) as scratch:
                shutil.copyfile(source.root / name, scratch)


def _inference_config(template: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """`template` with the network and preprocessing of `config`, and their computed settings frozen."""
    pending = list(SHARED_PARTS)
    parser = ConfigParser(copy.deepcopy(dict(config)))
    for name in pending:
        value = config[name]
        if is_computed(value) and name not in SHARED_PARTS:
            value = parser.get_parsed_content(name)
        template[name] = value
        referred = re.findall(r"@(\w+)", json.dumps(value))
        pending += [other for other in dict.fromkeys(referred) if other in config and other not in pending]
    template["imports"] = list(dict.fromkeys([*template["imports"], *config["imports"]]))
    return template


def _model_card(metadata: Mapping[str, Any]) -> str:
    outputs = metadata["network_data_format"]["outputs"]["pred"]["channel_def"].values()
    facts = "\n".join(f"    {line}" for line in [metadata["description"], f"Outputs: {', '.join(outputs)}"])
    return (
        f"# A model derived from {metadata['name']}\n\n{facts}\n\n"
        "The settings are in `configs/train.json`, and any validation scores in `configs/metadata.json`.\n\n"
        "This model is for research, not for diagnosis.\n"
    )
