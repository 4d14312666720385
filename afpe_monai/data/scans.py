"""The types of scan that a bundle can read, and all that depends on the type."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from monai.data import MetaTensor

from afpe_monai.data.readers import read_mask, read_radiograph, read_video, read_volume
from afpe_monai.data.readers.formats import Kind
from afpe_monai.data.readers.planes import read_image_or_video
from afpe_monai.data.readers.volume import mask_from_array, volume_from_array
from afpe_monai.errors import unknown_name
from afpe_monai.networks.positions import TIME_AXIS
from afpe_monai.tasks import Multiclass, Multilabel, Regression, Segmentation, Task


@dataclass(frozen=True)
class ScanType:
    """One value of the configs' `kind`.

    Attributes:
        files: What to search folders for.
        axes: The name of each axis, in the order that `read` gives them.
        usual_task: The task to take where a manifest's targets fit several.
        from_array: Does what `read` does, for a scan in memory.
        takes_mask: Whether a label map can say where to look.
        measured: For label maps, the task whose targets are measured on them and not listed.
    """

    name: str
    files: Kind | Literal["image"]
    read: Callable[[Path], MetaTensor]
    axes: tuple[str, ...]
    usual_task: type[Task]
    from_array: Callable[[np.ndarray, str], MetaTensor] | None = None
    takes_mask: bool = False
    measured: Task | None = None

    @property
    def spatial_axes(self) -> list[int]:
        return [index for index, axis in enumerate(self.axes) if axis != TIME_AXIS]

    @property
    def has_time(self) -> bool:
        return TIME_AXIS in self.axes

    @property
    def has_slices(self) -> bool:
        return len(self.spatial_axes) == 3

    @property
    def is_label_map(self) -> bool:
        return self.measured is not None


FERET_TASK = Regression(("min", "max"))

RADIOGRAPH = ScanType("radiograph", "radiograph", read_radiograph, ("row", "column"), Multilabel)
VOLUME = ScanType(
    "volume", "volume", read_volume, ("x", "y", "z"), Multiclass, volume_from_array, takes_mask=True
)
VIDEO = ScanType("video", "video", read_video, (TIME_AXIS, "row", "column"), Regression)
MASK = ScanType("mask", "volume", read_mask, VOLUME.axes, Regression, mask_from_array, measured=FERET_TASK)
# What a 2D segmentation reads. It takes a video frame by frame.
IMAGE = ScanType("image", "image", read_image_or_video, RADIOGRAPH.axes, Segmentation)

SCAN_TYPES = {scan.name: scan for scan in (RADIOGRAPH, VOLUME, VIDEO, MASK, IMAGE)}


def scan_type(kind: str) -> ScanType:
    if kind not in SCAN_TYPES:
        raise unknown_name("kind of scan", kind, SCAN_TYPES)
    return SCAN_TYPES[kind]
