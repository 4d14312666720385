"""Several networks of one shape that predict as one."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from afpe_monai.networks.base import Network, Output, adapt
from afpe_monai.networks.feret import FeretMLP
from afpe_monai.networks.segnet import AFPESegNet
from afpe_monai.networks.slices import AFPESliceViT
from afpe_monai.networks.unet import AFPEUNet
from afpe_monai.networks.vit import Encoder


def ensemble(member: nn.Module, count: int) -> "Ensemble":
    """`count` networks like `member`. They share a frozen backbone, which is stored and run only once."""
    if isinstance(member, AFPESliceViT) and member.backbone.frozen:
        shared = member.backbone
        return _SharingEnsemble([copy.deepcopy(member, {id(shared): shared}) for _ in range(count)])
    members = [copy.deepcopy(member) for _ in range(count)]
    if isinstance(member, FeretMLP):
        return _FeretEnsemble(members)
    # TorchScript needs `Ensemble`'s fixed arguments, which leave out series and covariates.
    is_fixed = isinstance(member, Encoder) and not (member.series or member.covariates)
    is_fixed |= isinstance(member, AFPEUNet | AFPESegNet)
    return Ensemble(members) if is_fixed else PlainEnsemble(members)


class Ensemble(Network):
    """The mean of its members' outputs, each divided by its own temperature.

    `predict` also gives each member's. The features are the first member's.
    """

    temperatures: Tensor

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.takes_any_size = getattr(members[0], "takes_any_size", False)
        self.register_buffer("temperatures", torch.ones(len(members)))

    def get_classifier(self) -> nn.Linear | None:
        return adapt(self.members[0]).get_classifier()

    def example_inputs(self, shape: list[int], variant: int) -> dict[str, Tensor]:
        return adapt(self.members[0]).example_inputs(shape, variant)

    def forward(
        self,
        image: Tensor,
        spacing: Tensor | None = None,
        size: Tensor | None = None,
        origin: Tensor | None = None,
    ) -> Tensor:
        return self._combine([member(image, spacing, size, origin) for member in self.members])

    def predict(self, image: Tensor, **geometry: Tensor) -> Output:
        outputs = [adapt(member).predict(image, **geometry) for member in self.members]
        members = torch.stack([output.logits for output in outputs], dim=-1) / self.temperatures
        return Output(members.mean(dim=-1), outputs[0].features, members)

    def _combine(self, outputs: list[Tensor]) -> Tensor:
        return (torch.stack(outputs, dim=-1) / self.temperatures).mean(dim=-1)


class _SharingEnsemble(Ensemble):
    def forward(
        self,
        image: Tensor,
        spacing: Tensor | None = None,
        size: Tensor | None = None,
        origin: Tensor | None = None,
        slots: Tensor | None = None,
        placement: Tensor | None = None,
        frames: Tensor | None = None,
        covariates: Tensor | None = None,
    ) -> Tensor:
        features, whole = self._extract(image, size)
        return self._combine(
            [
                member(features, spacing, whole, origin, slots, placement, frames, covariates)
                for member in self.members
            ]
        )

    def predict(self, image: Tensor, **geometry: Tensor) -> Output:
        features, geometry["size"] = self._extract(image, geometry.get("size"))
        return super().predict(features, **geometry)

    def _extract(self, image: Tensor, size: Tensor | None) -> tuple[Tensor, Tensor]:
        features = self.members[0].features_of(image, size)  # type: ignore[operator]
        if size is None:
            size = torch.tensor(list(image.shape[2:]), device=image.device).expand(image.shape[0], -1)
        return features, size


class _FeretEnsemble(Ensemble):
    def forward(self, image: Tensor) -> Tensor:  # type: ignore[override]
        return self._combine([member(image) for member in self.members])


class PlainEnsemble(Ensemble):
    """Of networks that get whichever of a batch's tensors they name."""

    def forward(self, image: Tensor, **geometry: Tensor) -> Tensor:  # type: ignore[override]
        return self._combine([adapt(member)(image, **geometry) for member in self.members])
