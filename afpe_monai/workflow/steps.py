"""The parts of one training or evaluation step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import monai.engines
import numpy as np
import torch
from monai.transforms import Transform
from torch import Tensor, nn

from afpe_monai.data.batches import geometry_of
from afpe_monai.data.cases import Cohort
from afpe_monai.data.transforms.augmentation import augment
from afpe_monai.errors import InputError
from afpe_monai.tasks import Multiclass, Segmentation, Task
from afpe_monai.tasks.segmentation import without_unlabelled

DIVERGED = "The loss is no longer finite, so training stops. Lower --learning_rate."


@dataclass
class PrepareBatch(monai.engines.PrepareBatch):
    """Move a batch to the device, augment it there, and pass its geometry on to the network."""

    augmentation: Sequence[Callable] = ()

    def __call__(
        self, batchdata: dict[str, Any], device: Any = None, non_blocking: bool = False, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None, tuple, dict[str, Tensor]]:
        batch = {
            key: value.to(device, non_blocking=non_blocking)
            for key, value in batchdata.items()
            if isinstance(value, Tensor)
        }
        for transform in self.augmentation:
            batch = augment(batch, transform)
        return batch["image"], batch.get("label"), (), geometry_of(batch)


class TaskLoss(nn.Module):
    """The mean loss over the known targets. It stops a run whose loss is no longer finite.

    Args:
        task: What the network predicts.
        loss: Replaces the task's own. It gets one-hot targets, or class numbers if it has `to_onehot_y`.
        class_weights: For the task's own loss: "balanced", or one number for each class.
        cohort: The data, whose training cases "balanced" counts.
    """

    def __init__(
        self,
        task: Task,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        class_weights: str | Sequence[float] | None = None,
        cohort: Cohort | None = None,
    ) -> None:
        super().__init__()
        self.task = task
        self.loss: Any = loss.loss if type(loss) is TaskLoss else loss
        self.class_weights: Tensor | None = loss.class_weights if type(loss) is TaskLoss else None
        if class_weights is not None:
            if cohort is None or self.loss is not None:
                raise InputError("class_weights needs the task's own loss, and the cohort.")
            targets = np.array([case.target for case in cohort.splits["train"]], dtype=float)
            self.class_weights = torch.tensor(task.class_weights(class_weights, targets)).float()
        if getattr(self.loss, "to_onehot_y", False) and not isinstance(task, Multiclass | Segmentation):
            raise InputError(
                f"to_onehot_y is for one class in each case, but the task is {task.kind}. Leave it out."
            )

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        known = ~target.isnan()
        if self.task.is_dense:
            losses = (self.loss or self.task.losses)(*without_unlabelled(output, target)).mean()
        elif self.loss is None:
            losses = self.task.losses(output, target.nan_to_num())
            if self.class_weights is not None:
                self.class_weights = self.class_weights.to(target.device)
                losses = self.task.weigh(losses, target.nan_to_num(), self.class_weights)
        elif getattr(self.loss, "to_onehot_y", False):
            losses = self.loss(output, target.argmax(dim=1, keepdim=True))
        else:
            is_elementwise = getattr(self.loss, "reduction", None) == "none"
            losses = self.loss(output, target.nan_to_num() if is_elementwise else target)
        if losses.dim():
            losses = losses.reshape(len(target), -1)
            counted = (
                known if losses.shape == known.shape else known.all(dim=1, keepdim=True).expand_as(losses)
            )
            losses = (losses * counted).sum() / counted.sum().clamp(min=1)
        if losses.is_cpu and not losses.isfinite():  # `History` checks a GPU's, without a wait in each step
            if self.loss is not None and not known.all():
                raise InputError(
                    'Some labels are unknown. To leave them out, give the loss "reduction": "none".'
                )
            raise InputError(DIVERGED)
        return losses


@dataclass
class ToPredictiond(Transform):
    """Turn the network's "pred" into probabilities, or clip a regression's outputs to what is possible.

    Args:
        task: What the network predicts.
        limits: The least and greatest value, by the name of an output; `None` for no bound.
        temperature: Divides the logits of classes. "auto" is 1, as it is until a run has fitted it.
    """

    task: Task
    limits: Mapping[str, Sequence[float | None]] = field(default_factory=dict)
    temperature: float | str = 1.0

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        output = data["pred"].cpu().double()  # Apple's GPUs have no float64
        if self.task.gives_probabilities and not isinstance(self.temperature, str):
            output = output / self.temperature
        output = self.task.activate(output)
        columns = [
            column.clamp(*self.limits[name]) if name in self.limits else column
            for name, column in zip(self.task.outputs, output.unbind(dim=-1), strict=True)
        ]
        return {**data, "pred": torch.stack(columns, dim=-1)}
