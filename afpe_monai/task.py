"""What a network predicts."""

from dataclasses import dataclass
from typing import Literal

TaskKind = Literal["multiclass", "multilabel", "regression"]


@dataclass(frozen=True)
class Task:
    """The kind of prediction and the name of each output, in the network's order."""

    kind: TaskKind
    outputs: tuple[str, ...]
