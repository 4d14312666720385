"""Moved to `tensors`."""

from afpe_monai.data.readers.tensors import as_image

__all__ = ["as_image"]
