"""The MONAI Label app. It needs an environment with MONAI Label: see docs/deploy.md."""

import sys
from contextlib import redirect_stdout

from pydicom import uid

# MONAI Label imports pydicom-seg, whose last release takes one UID from a module that pydicom 3 dropped.
sys.modules.setdefault("pydicom._storage_sopclass_uids", uid)
with redirect_stdout(None):  # It would print that it allows every origin, which `access.Guard` does not.
    import monailabel.app  # noqa: F401
