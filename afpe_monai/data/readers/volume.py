"""Moved to `tensors`."""

from afpe_monai.data.readers.tensors import mask_from_array, read_mask, read_volume, volume_from_array

__all__ = ["mask_from_array", "read_mask", "read_volume", "volume_from_array"]
