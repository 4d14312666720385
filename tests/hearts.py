"""What the tests of the MR heart model share."""

import nibabel
import numpy as np

# Rows, columns and slices in LPS. The last points to the apex: left, front and feet.
SHORT_AXIS = np.array([[3, 3, 0], [1, -1, 4], [2 * 2**0.5, -2 * 2**0.5, -(2**0.5)]]) / 18**0.5


def real_beat(real_data, part="images"):
    """ED and ES of ACDC's patient 005, cut to 200 mm around the heart, and their spacing."""
    files = {
        name: [nibabel.load(real_data / f"acdc/{name}/005_{phase}.nii.gz") for phase in ("ED", "ES")]
        for name in (part, "labels")
    }
    x, y, _ = np.argwhere(files["labels"][0].get_fdata()).mean(axis=0).astype(int)
    beat = np.stack([file.get_fdata()[x - 72 : x + 72, y - 72 : y + 72] for file in files[part]])
    return beat.astype(np.int16), np.array(files[part][0].header.get_zooms(), float).round(4)
