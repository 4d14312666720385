import re

import numpy as np
import pytest
import torch

from afpe_monai.errors import InputError


def assert_refused(reader, path, cause):
    """Reading `path` fails with one line that starts with its name and matches `cause` after that."""
    with pytest.raises(InputError) as caught:
        reader(path)
    message = str(caught.value)
    assert message.startswith(f"{path}: ")
    assert "\n" not in message
    assert re.search(cause, message.removeprefix(f"{path}: ")), message


def stored_indices(image):
    """For each spatial axis of the stored array, its index at each of the image's voxels."""
    shape = image.shape[1:]
    to_stored = np.linalg.solve(image.meta["original_affine"].numpy(), image.affine.numpy())
    indices = np.indices((*shape, 1)[:3]).reshape(3, -1)
    stored = to_stored[:3, :3] @ indices + to_stored[:3, 3:]
    np.testing.assert_allclose(stored, stored.round(), atol=1e-6)
    assert stored.round().min() >= 0
    return tuple(stored.round().astype(int).reshape(3, *shape)[: len(shape)])


def assert_leads_back(image, stored, loss=0):
    """The source geometry finds each of the image's values in the `stored` array."""
    assert image.meta["spatial_shape"] == stored.shape
    assert type(image.meta["spatial_shape"]) is tuple
    assert (image.meta["original_affine"].shape, image.meta["original_affine"].dtype) == (
        (4, 4),
        torch.float64,
    )
    np.testing.assert_allclose(image.numpy()[0].astype(float), stored[stored_indices(image)], atol=loss)
