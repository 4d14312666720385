import re

import pytest

from afpe_monai.errors import InputError


def assert_refused(reader, path, cause):
    """Reading `path` fails with one line that starts with its name and matches `cause` after that."""
    with pytest.raises(InputError) as caught:
        reader(path)
    message = str(caught.value)
    assert message.startswith(f"{path}: ")
    assert "\n" not in message
    assert re.search(cause, message.removeprefix(f"{path}: ")), message
