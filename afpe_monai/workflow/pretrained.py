"""Starting a run from a pretrained backbone."""

import logging
import math
from pathlib import Path

import torch
from torch import nn

from afpe_monai.bundle.folder import Bundle
from afpe_monai.data.batches import collate
from afpe_monai.data.dataset import CachedCases
from afpe_monai.data.features import CachedFeatures
from afpe_monai.errors import InputError
from afpe_monai.files import read_json
from afpe_monai.networks.backbone import Backbone
from afpe_monai.networks.hub import load_backbone
from afpe_monai.networks.slices import AFPESliceViT

logger = logging.getLogger(__name__)

STANDARDIZED_CASES = 128


def start_backbone(backbone: Backbone, source: str | Path | None, parent: Bundle | None) -> None:
    """Load the weights of `source`, unless they come with those of a `parent` that is fine-tuned."""
    if parent is None:
        load_backbone(backbone, source)
    elif (theirs := read_json(parent.config("inference")).get("backbone_config")) is None:
        raise InputError(f"{parent.root.name} has no pretrained backbone. Fine-tune it without the overlay.")
    elif theirs["sha256"] != backbone.config["sha256"]:
        raise InputError(f"{parent.root.name} started from {theirs['name']}. Give that as --backbone.")
    logger.info(
        "Backbone: %s, revision %s. %s",
        backbone.config["name"],
        backbone.config["revision"] or f"unknown (SHA-256 {backbone.config['sha256'][:12]})",
        "It is frozen, so images are not augmented." if backbone.frozen else "Its last blocks learn.",
    )


@torch.no_grad()
def standardize_features(network: nn.Module, dataset: CachedCases) -> None:
    """Fit the scaling of a backbone's features to training cases. A fine-tuned network keeps its own."""
    if not isinstance(network, AFPESliceViT) or network.feature_mean.any():
        return
    tokens = []
    for index in range(0, len(dataset), math.ceil(len(dataset) / STANDARDIZED_CASES)):
        image = collate([dataset[index]])["image"].to(network.feature_mean.device)
        features = image if isinstance(dataset, CachedFeatures) else network.extract(image)
        tokens.append(features.movedim(1, -1).flatten(0, -2))
    network.standardize(torch.cat(tokens))
