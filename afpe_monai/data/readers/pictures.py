"""Moved to `pixels`."""

from afpe_monai.data.readers.pixels import read_colours

__all__ = ["read_colours"]
