"""Readers that turn users' files into `MetaTensor`s with one axis order, or one line of error."""

from afpe_monai.data.readers.radiograph import read_radiograph
from afpe_monai.data.readers.search import find_inputs
from afpe_monai.data.readers.video import read_video
from afpe_monai.data.readers.volume import read_mask, read_volume

__all__ = ["find_inputs", "read_mask", "read_radiograph", "read_video", "read_volume"]
