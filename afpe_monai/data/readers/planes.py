"""Moved to `tensors`."""

from afpe_monai.data.readers.tensors import is_2d_image as is_picture
from afpe_monai.data.readers.tensors import read_image_or_video
from afpe_monai.data.readers.tensors import read_label_image as read_label_picture

__all__ = ["is_picture", "read_image_or_video", "read_label_picture"]
