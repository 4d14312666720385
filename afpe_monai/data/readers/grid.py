"""Moved to `stored`."""

from afpe_monai.data.readers.stored import SourceGrid

__all__ = ["SourceGrid"]
