"""What training, predicting and export ask of a network."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from afpe_monai.networks.positions import Positions


class Network(nn.Module):
    """Maps `image`, and any of `spacing`, `size` and `origin` that its batch has, to `(batch, outputs)`."""

    if TYPE_CHECKING:  # TorchScript would take the annotation for an interface
        head: nn.Linear

    def get_classifier(self) -> nn.Linear | None:
        """The last layer, with a row for each output."""
        return self.head

    def reset_classifier(self, num_classes: int) -> None:
        self.head = nn.Linear(self.head.in_features, num_classes)

    def example_inputs(self, shape: list[int], variant: int) -> dict[str, Tensor]:
        """Random arguments for `forward`, given the `shape` of a training sample.

        They differ between variants in each size that the network leaves free. No free size is 1, and no two
        are alike, since ONNX would take those as fixed.
        """
        return {"image": torch.randn(variant + 2, *shape, generator=torch.Generator().manual_seed(variant))}


class Tokens(NamedTuple):
    """What a tokenizer gives the encoder, and the encoder gives back.

    Attributes:
        features: `(batch, tokens, width)`.
        coordinates: `(batch or 1, tokens, axes)`, in the frame of the network's `Positions`.
        valid: `(batch, tokens)`, false for padding. `None` where there is none.
    """

    features: Tensor
    coordinates: Tensor
    valid: Tensor | None


def find_positions(network: nn.Module) -> Positions | None:
    """The part of any network that encodes positions, if it has one of ours."""
    return next((part for part in network.modules() if isinstance(part, Positions)), None)
