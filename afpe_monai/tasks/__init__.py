"""What a network predicts. Each task is one class, which answers all that depends on its kind."""

from collections.abc import Mapping, Sequence
from typing import Any

from afpe_monai.plugins import find_class
from afpe_monai.tasks.base import Task
from afpe_monai.tasks.segmentation import Segmentation
from afpe_monai.tasks.tabular import Multiclass, Multilabel, Regression

__all__ = ["Multiclass", "Multilabel", "Regression", "Segmentation", "Task"]

TASKS: dict[str, type[Task]] = {
    task.kind: task for task in (Multiclass, Multilabel, Regression, Segmentation)
}


def find_task(kind: str) -> type[Task]:
    """The class of one of `TASKS`, or the one that `kind` names as `module.Class`."""
    return TASKS.get(kind) or find_class("task", kind, Task, TASKS)


def build_task(kind: str, channels: Sequence[str], options: Mapping[str, Any] | None = None) -> Task:
    return find_task(kind).restore(channels, options or {})
