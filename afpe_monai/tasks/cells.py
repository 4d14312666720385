"""`class_key` lives in `afpe_monai.tables`."""

from afpe_monai.tables import class_key

__all__ = ["class_key"]
