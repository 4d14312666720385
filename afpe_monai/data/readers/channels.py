"""Moved to `dicom.stack`."""

from afpe_monai.data.readers.dicom.stack import split_channels

__all__ = ["split_channels"]
