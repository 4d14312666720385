"""What training, predicting and export ask of a network, and the adapter for any other module."""

import inspect
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from afpe_monai.errors import InputError, is_out_of_memory
from afpe_monai.networks.backbone import find_backbone
from afpe_monai.networks.positions import Positions

GEOMETRY = ("spacing", "size", "origin", "positions", "slots", "placement", "frames", "covariates")
HEAD_NAMES = ("head", "classifier", "fc")
_NUMBERING_HOOKS = threading.Lock()  # torch counts its hooks without one


class Output(NamedTuple):
    """What `Network.predict` returns.

    Attributes:
        logits: What `forward` returns.
        features: What enters the last linear layer, `(batch, width)`; in an ensemble, the first member's.
            For a segmenter, its encoder's pooled maps. `None` for a network with neither.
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
    """What a tokenizer gives the encoder.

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


def adapt(module: nn.Module) -> Network:
    """`module` itself if it is one of our networks, and otherwise an adapter with the same state dict."""
    return module if isinstance(module, Network) else PlainNetwork(module)


class PlainNetwork(Network):
    """Gives a module only the geometry that its `forward` names, and takes the first of several outputs."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        arguments = inspect.signature(module.forward).parameters
        takes_any = any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())
        self.geometry = [name for name in GEOMETRY if takes_any or name in arguments]
        self._has_batch_norm = any(isinstance(part, _BatchNorm) for part in module.modules())
        self.train(module.training)

    def forward(self, image: Tensor, **geometry: Tensor) -> Tensor:
        taken = {name: value for name, value in geometry.items() if name in self.geometry}
        if "size" in geometry and "size" not in taken and not self.training:
            # It cannot tell padding from image, and no case's result may depend on the others in its batch.
            return torch.cat(
                [self._alone(image, taken, *case) for case in enumerate(geometry["size"].tolist())]
            )
        if self.training and len(image) == 1 and self._has_batch_norm:
            # As an epoch's last batch may be. BatchNorm refuses one value for a channel, but takes it twice.
            return self(*_twice([image]), **dict(zip(taken, _twice(taken.values()), strict=True)))[:1]
        try:
            output = self.module(image, **taken)
        except (RuntimeError, ValueError) as error:
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0].rstrip(".")
            raise InputError(
                f"{type(self.module).__name__} cannot take this input of {list(image.shape[1:])} ({cause}). "
                "Check its spatial_dims, its channels and --image_size. A volume keeps its own few slices "
                "unless you give --enlarge True and --max_slice_step 1."
            ) from error
        return output[0] if isinstance(output, tuple | list) else output

    def predict(self, image: Tensor, **geometry: Tensor) -> Output:
        if (head := self.get_classifier()) is None:
            return super().predict(image, **geometry)
        entered: list[Tensor] = []
        thread = threading.get_ident()

        def record(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if threading.get_ident() == thread:
                entered.append(inputs[0].clone())

        with _NUMBERING_HOOKS:
            hook = head.register_forward_pre_hook(record)
        with hook:
            logits = self(image, **geometry)
        has_rows = all(part.ndim == 2 for part in entered) and sum(map(len, entered)) == len(image)
        return Output(logits, torch.cat(entered) if has_rows else None)

    def _alone(self, image: Tensor, geometry: dict[str, Tensor], row: int, size: list[int]) -> Tensor:
        own = {name: value[row : row + 1] for name, value in geometry.items()}
        return self(image[(slice(row, row + 1), slice(None), *map(slice, size))], **own)

    def get_classifier(self) -> nn.Linear | None:
        layers = {name: part for name, part in self.module.named_modules() if isinstance(part, nn.Linear)}
        named = [part for name, part in layers.items() if name.partition(".")[0] in HEAD_NAMES]
        return next(reversed(named or layers.values()), None)

    def reset_classifier(self, num_classes: int) -> None:
        """Only a layer called `head` is sure to be all that depends on the number."""
        if isinstance(head := getattr(self.module, "head", None), nn.Linear):
            self.module.head = nn.Linear(head.in_features, num_classes)

    def example_inputs(self, shape: list[int], variant: int) -> dict[str, Tensor]:
        inputs = super().example_inputs(shape, variant)
        if "spacing" in self.geometry:
            inputs["spacing"] = 1 + inputs["image"].flatten(1)[:, : len(shape) - 1].abs()
        return inputs

    # The module's own keys, so that MONAI loads and exports the weights without this adapter.
    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
            return getattr(self.module, name)


def _twice(batches: Iterable[Tensor]) -> list[Tensor]:
    return [torch.cat([batch, batch]) for batch in batches]
