"""Images of one plane, still or moving, and the label maps that are drawn on them."""

from pathlib import Path

import numpy as np
from monai.data import MetaTensor
from PIL import Image

from afpe_monai.data.readers import dicom, nifti
from afpe_monai.data.readers.container import CONTAINERS
from afpe_monai.data.readers.formats import detect_format
from afpe_monai.data.readers.guards import reading
from afpe_monai.data.readers.oriented import to_labels
from afpe_monai.data.readers.pictures import open_picture
from afpe_monai.data.readers.radiograph import read_radiograph
from afpe_monai.data.readers.video import read_video
from afpe_monai.errors import InputError


def read_image_or_video(path: Path) -> MetaTensor:
    """What `read_video` gives for a video or a cine, and what `read_radiograph` gives for anything else."""
    with reading(path):
        file_format = detect_format(path)
        moves = file_format == "dicom" and dicom.kind_of(dicom.read_header(path)) == "video"
        moves |= file_format == "nifti" and nifti.plane_kind(nifti.read_header(path)) != "radiograph"
    return (read_video if moves or file_format in CONTAINERS else read_radiograph)(path)


def is_picture(path: Path) -> bool:
    """Whether it is an image file, or a NIfTI file of two axes."""
    with reading(path):
        file_format = None if path.is_dir() else detect_format(path)
        return file_format == "picture" or (file_format == "nifti" and nifti.read_header(path)["dim"][0] == 2)


def read_label_picture(path: Path) -> np.ndarray:
    """The values `(rows, columns)` as they are stored: grey levels, or the indices of a palette."""
    with reading(path):
        if detect_format(path) == "nifti":
            return to_labels(nifti.read_planes(path, "radiograph")[0][0]).astype(np.int32)
    with reading(path), open_picture(path) as picture:
        if picture.format in ("JPEG", "MPO"):
            raise InputError("JPEG changes a label map's values. Save it as PNG, from the original.")
        if getattr(picture, "is_animated", False):
            raise InputError("it holds several images. Save a stack of labels as NIfTI or NRRD.")
        values = np.atleast_3d(np.asarray(picture))
        colours = values[..., :3] if Image.getmodebase(picture.mode) == "RGB" else values[..., :1]
        if (colours != colours[..., :1]).any():
            raise InputError(
                "its labels are colours. Save it with one grey value for each, or with a palette."
            )
        if (colours != np.rint(colours)).any():
            raise InputError("a label map holds whole numbers, but this has fractions. Threshold it.")
        return colours[..., 0].astype(np.int32)
