"""What a network predicts. Each task is one class, which answers all that depends on its kind."""

from collections.abc import Sequence

from afpe_monai.plugins import find_class
from afpe_monai.tasks.base import Task
from afpe_monai.tasks.classification import Multiclass, Multilabel
from afpe_monai.tasks.regression import Regression

__all__ = ["Multiclass", "Multilabel", "Regression", "Task"]

TASKS: dict[str, type[Task]] = {task.kind: task for task in (Multiclass, Multilabel, Regression)}


def find_task(kind: str) -> type[Task]:
    """The class of one of `TASKS`, or the one that `kind` names as `module.Class`."""
    return TASKS.get(kind) or find_class("task", kind, Task, TASKS)


def build_task(kind: str, outputs: Sequence[str]) -> Task:
    return find_task(kind)(tuple(outputs))
