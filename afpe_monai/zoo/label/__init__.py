"""The MONAI Label app. It needs an environment with MONAI Label: see docs/deploy.md."""

import sys

from pydicom import uid

# MONAI Label imports pydicom-seg, whose last release takes one UID from a module that pydicom 3 dropped.
sys.modules.setdefault("pydicom._storage_sopclass_uids", uid)
