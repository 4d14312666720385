"""Moved to `preprocessing`."""

from afpe_monai.data.preprocessing import decide_intensity

__all__ = ["decide_intensity"]
