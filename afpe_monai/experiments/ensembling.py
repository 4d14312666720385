"""The bundles of a cross-validation's folds, as one."""

import copy
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from afpe_monai.analysis.decisions import Decisions
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.bundle.config import Config, resolve
from afpe_monai.bundle.folder import METADATA_KEY, Bundle
from afpe_monai.bundle.ood import read_detector
from afpe_monai.bundle.provenance import write_learned
from afpe_monai.bundle.syntax import as_plain_text
from afpe_monai.bundle.weights import load_weights
from afpe_monai.bundle.writing import copy_terms, write_bundle
from afpe_monai.tensor_files import save_tensors


def write_ensemble(members: Sequence[Bundle], output: Bundle, held_out: Predictions, methods: str) -> None:
    """Its thresholds and margins come from `held_out`, the predictions out of fold."""
    first, config = members[0], _config(members)
    write_bundle(config, output, _metadata(members, held_out, config.items, methods))
    copy_terms(first, output)
    network = resolve(output, stage="inference").build("network_def")
    for own, member in zip(network.members, members, strict=True):
        load_weights(own, member)
    network.temperatures.copy_(torch.tensor([member.temperature for member in members]))
    save_tensors(network.state_dict(), output.weights)
    held_out.write(output.validation_file)
    write_learned(output, None, members)
    if detector := read_detector(first):
        detector.write(output)


def _config(members: Sequence[Bundle]) -> Config:
    configs = [resolve(member) for member in members]
    first = configs[0]
    network = {
        "_target_": "afpe_monai.workflow.ensemble",
        "member": first.items["network_def"],
        "count": len(members),
    }
    changes = {"fold": None, "network_def": network, "calibration_temperature": 1}  # Each member has its own.
    if first.settings.pixel_size:  # In release 0.2.0, each fold chose its own.
        changes["pixel_size"] = statistics.median_low(each.items["pixel_size"] for each in configs)
    return first | changes


def _metadata(
    members: Sequence[Bundle], held_out: Predictions, config: dict[str, Any], methods: str
) -> dict[str, Any]:
    metadata = copy.deepcopy(members[0].metadata)
    metadata["description"] = f"An ensemble of {len(members)} folds. {metadata['description']}"
    metadata["eval_metrics"] = {}
    chosen = Decisions.choose(held_out, sensitivity=config.get("sensitivity")).to_json()
    if held_out.task.is_dense:
        votes = [name for member in members for name in member.chosen.get("largest_piece", ())]
        chosen["largest_piece"] = [
            name for name in dict.fromkeys(votes) if 2 * votes.count(name) > len(members)
        ]
    facts = {
        name: fact
        for name, fact in metadata[METADATA_KEY].items()
        if name not in ("best_epoch", "cases", "caveats")
    }
    if "target_range" in facts:
        facts["target_range"] = held_out.task.target_range(held_out.true)  # type: ignore[arg-type]
    unlearned = set.intersection(*(set(member.unlearned) for member in members))
    facts["unlearned"] = [as_plain_text(name) for name in held_out.task.outputs if name in unlearned]
    metadata[METADATA_KEY] = facts | {"members": len(members), "chosen": chosen, "methods": methods}
    return metadata
