import logging
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")

# The suite runs one process per core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AFPE_MONAI_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def quiet_log():
    """A logging.conf lowers the level for the whole process, and so for whichever test comes next."""
    logging.getLogger("afpe_monai").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("AFPE_MONAI_TEST_DATA")
    if not folder:
        pytest.skip("needs real data: set AFPE_MONAI_TEST_DATA (see docs/development.md)")
    return Path(folder).resolve()
