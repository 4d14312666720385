import json

import pytest

from afpe_monai.data import load_cohort
from tests.data.sources.manifests import touch

KINDS = {"multiclass": "volume", "multilabel": "radiograph", "regression": "video"}


@pytest.fixture
def read(tmp_path):
    """Reads CSV text or a JSON object, beside the empty files 0.png to 39.png and m.nii.gz."""
    touch(tmp_path, *(f"{index}.png" for index in range(40)), "m.nii.gz")

    def read(content, default_kind="multiclass", needs_targets=True, **options):
        path = tmp_path / ("list.csv" if isinstance(content, str) else "list.json")
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return load_cohort(KINDS[default_kind] if needs_targets else "mask", manifest=path, **options)

    return read
