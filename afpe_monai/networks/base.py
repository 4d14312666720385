"""What training, predicting and export ask of a network."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from afpe_monai.networks.backbone import find_backbone
from afpe_monai.networks.positions import Positions


class Output(NamedTuple):
    """What `Network.predict` returns.

    Attributes:
        logits: What `forward` returns.
        features: What enters the last linear layer, `(batch, width)`; in an ensemble, the first member's.
            `None` for a network without such a layer.
        members: Each member's logits over its temperature, along a further last axis. `None` for one network.
    """

    logits: Tensor
    features: Tensor | None = None
    members: Tensor | None = None


class Network(nn.Module):
    """Maps `image`, and any of `spacing`, `size` and `origin` that its batch has, to `(batch, outputs)`."""

    if TYPE_CHECKING:  # TorchScript would take the annotation for an interface
        head: nn.Linear

    def predict(self, image: Tensor, **geometry: Tensor) -> Output:
        """The logits, with the features and members' logits behind them. Threads may share the network."""
        return Output(self(image, **geometry))

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """The parameters that may need learning rates of their own, each in the order of `parameters()`.

        Returns:
            "scales" (learned scales), "backbone" (a pretrained backbone's blocks that learn), "attention"
            (`AFPEUNet`'s) and "weights" (the rest). A backbone's frozen parameters are in none.
        """
        backbone = find_backbone(self)
        pretrained = set(backbone.parameters()) if backbone else set()
        groups: dict[str, list[nn.Parameter]] = {"weights": [], "scales": [], "backbone": [], "attention": []}
        for name, parameter in self.named_parameters():
            if parameter not in pretrained:
                groups["scales" if name.endswith("log_gain") else "weights"].append(parameter)
            elif parameter.requires_grad:
                groups["backbone"].append(parameter)
        return groups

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
