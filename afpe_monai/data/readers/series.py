"""Moved to `dicom.series`."""

from afpe_monai.data.readers.dicom.series import files_behind, series_headers

__all__ = ["files_behind", "series_headers"]
