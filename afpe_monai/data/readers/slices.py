"""Moved to `dicom.stack`."""

from afpe_monai.data.readers.dicom.stack import Slice, affine_of, by_position, slices_of

__all__ = ["Slice", "affine_of", "by_position", "slices_of"]
