"""The features of a case: what enters the network's last layer, averaged over the case's samples."""

import threading
from collections.abc import Callable, Sequence

import numpy as np
from monai.inferers import SimpleInferer
from torch import Tensor, nn

from afpe_monai.bundle.familiarity import Appearance
from afpe_monai.data.batches import Batch
from afpe_monai.networks.plain import adapt
from afpe_monai.workflow.precision import AutocastInferer


def infer_with_features(
    inferer: Callable, image: Tensor, network: nn.Module, **geometry: Tensor
) -> tuple[Tensor, np.ndarray | None]:
    """The inferer's outputs, and each sample's features if the network has a last layer that takes a row."""
    head = adapt(network).get_classifier()
    if head is None:
        return inferer(image, network, **geometry), None
    if type(inferer) not in (SimpleInferer, AutocastInferer):
        # It may flip or cut the image, and the statistics are of the image as it is.
        _, features = infer_with_features(SimpleInferer(), image, network, **geometry)
        return inferer(image, network, **geometry), features
    entered: list[np.ndarray] = []
    thread = threading.get_ident()

    def record(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if threading.get_ident() == thread:  # A server's requests share the network.
            entered.append(inputs[0].detach().float().cpu().numpy().copy())

    with head.register_forward_pre_hook(record):
        outputs = inferer(image, network, **geometry)
    has_rows = all(part.ndim == 2 for part in entered) and sum(map(len, entered)) == len(image)
    return outputs, np.concatenate(entered) if has_rows else None


def appearances(batch: Batch, features: np.ndarray) -> list[Appearance]:
    """One for each sample of the batch."""
    if "source_spacing" not in batch:
        return [Appearance(row, *np.full((3, 1), np.nan)) for row in features]
    spacing, input_spacing = (batch[key].cpu().numpy() for key in ("source_spacing", "spacing"))
    input_spacing = np.where(np.isnan(spacing), np.nan, input_spacing)
    voxels = batch["size"].cpu().numpy() if "size" in batch else np.array(batch["image"].shape[2:])
    return list(map(Appearance, features, voxels * input_spacing, spacing, input_spacing))


def stack(several: Sequence[Appearance]) -> Appearance:
    return Appearance(*(np.stack(np.broadcast_arrays(*values)) for values in zip(*several, strict=True)))


def average(samples: Sequence[Appearance]) -> Appearance:
    return Appearance(*(values.mean(axis=0) for values in stack(samples)))
