"""Cases and cohorts: what every source of data is turned into."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np

from afpe_monai.data.label_map import PackedLabelMap
from afpe_monai.tasks import Task

SPLITS = ("train", "val", "test")


@dataclass(frozen=True, eq=False)
class Case:
    """One row of predictions.csv, before anything is decoded.

    Attributes:
        id: Unique within a split: a file's path as the data set lists it, or the row of an npz split.
        scan: An absolute path (a file, or a folder with a DICOM series), or a volume already in memory.
        target: One number per output: one-hot for classes, NaN where unknown. `None` without labels.
        patient: Whose scan it is, where known.
        mask: A label map that locates the object of interest in `scan`.
        label: The object's value in `mask`, or in `scan` when that is itself a label map.
        spacing: Millimetres per spatial axis, for an image whose file does not say.
        channels: Further images of the case, which follow `scan` as channels on its grid.
        label_name: What the mask's file calls `label`, or the name of a file that holds one object.
        label_map: The mask, if it was read already to find its labels.
        segmentation: The label map to learn.
        cells: Its row of a labelled manifest, by column.
    """

    scan: Path | np.ndarray
    target: tuple[float, ...] | None = None
    patient: str | None = None
    id: str = ""
    mask: Path | None = None
    label: int | None = None
    spacing: tuple[float, ...] | None = None
    channels: tuple[Path, ...] = ()
    label_name: str | None = None
    label_map: PackedLabelMap | None = field(default=None, repr=False)
    segmentation: Path | None = None
    cells: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Cohort:
    """A labelled data set, with a list of cases (perhaps empty) under each name in `SPLITS`.

    Attributes:
        generated_split: Whether the source drew some of the split itself, so that it is worth saving.
        lists_test: Whether the test split is the data's own even so.
        overruled: The cases that a saved split has moved into or out of that test split.
        tables: The files that the labels were read from.
    """

    name: str
    task: Task
    splits: dict[str, list[Case]]
    synthetic: bool = False
    generated_split: bool = False
    lists_test: bool = False
    overruled: tuple[str, ...] = ()
    tables: tuple[Path, ...] = ()

    @cached_property
    def unlearned(self) -> tuple[str, ...]:
        """The outputs whose training targets never vary, as for a class without a case."""
        targets = np.array([case.target for case in self.splits["train"] if case.target], dtype=float)
        return tuple(compress(self.task.outputs, ~self.task.varies(targets))) if targets.size else ()

    def map(self, change: Callable[[Case], Case]) -> "Cohort":
        return replace(self, splits={split: list(map(change, cases)) for split, cases in self.splits.items()})

    def cases(self, split: str) -> list[Case]:
        """The cases of one split, or with "all" of every split, their ids then starting with its name."""
        if split != "all":
            return self.splits[split]
        return [replace(case, id=f"{name}/{case.id}") for name in SPLITS for case in self.splits[name]]
