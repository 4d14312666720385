"""Moved to `guards`."""

from afpe_monai.data.readers.guards import name_a_few, warn_once

__all__ = ["name_a_few", "warn_once"]
