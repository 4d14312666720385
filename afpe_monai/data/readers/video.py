"""Videos from container files and multi-frame DICOM."""

from pathlib import Path

import numpy as np
from monai.data import MetaTensor

from afpe_monai.data.readers import nifti
from afpe_monai.data.readers.cine import read_cine
from afpe_monai.data.readers.container import CONTAINERS, read_container
from afpe_monai.data.readers.formats import detect_format, unsupported
from afpe_monai.data.readers.grid import SourceGrid
from afpe_monai.data.readers.guards import reading
from afpe_monai.data.readers.image import as_image
from afpe_monai.data.readers.notes import warn_once
from afpe_monai.data.readers.pixels import to_grey_levels
from afpe_monai.errors import InputError


def read_video(path: Path) -> MetaTensor:
    """Read an upright (1, frames, rows, columns) uint8 video, with seconds in `meta["timestamps"]`."""
    path = Path(path)
    with reading(path):
        file_format, has_timing = detect_format(path), True
        if file_format == "dicom":
            (frames, timestamps, source), spacing = read_cine(path)
        elif file_format in CONTAINERS:
            (frames, timestamps, source), spacing = read_container(path, file_format), None
        elif file_format == "nifti":
            values, spacing = nifti.read_planes(path, "video")
            frames, source = to_grey_levels(values).round().astype(np.uint8), SourceGrid(values.shape)
            if (interval := nifti.frame_interval(nifti.read_header(path))) is None:
                warn_once(
                    "%s: it states no timing, so 50 frames a second are assumed, as for all like it.", path
                )
            timestamps, has_timing = np.arange(len(frames)) * (interval or 1 / 50), interval is not None
        elif file_format == "picture":
            raise InputError("it is a still picture, not a video.")
        else:
            raise unsupported("video")
        if timestamps is None:
            raise InputError("its frames have no usable timing. Convert it again with a stated frame rate.")
        affine = np.diag([timestamps[-1] / (len(frames) - 1), *(spacing or (1, 1)), 1])
        return as_image(
            frames[None],
            affine,
            path,
            source,
            has_spacing=spacing is not None,
            timestamps=timestamps,
            has_timing=has_timing,
        )
