import json

import pytest

from afpe_monai.data.sources.manifest import read_manifest
from tests.data.sources.manifests import touch


@pytest.fixture
def read(tmp_path):
    """Reads CSV text or a JSON object, beside the empty files 0.png to 39.png and m.nii.gz."""
    touch(tmp_path, *(f"{index}.png" for index in range(40)), "m.nii.gz")

    def read(content, default_kind="multiclass", **options):
        path = tmp_path / ("list.csv" if isinstance(content, str) else "list.json")
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return read_manifest(path, default_kind=default_kind, seed=0, **options)

    return read
