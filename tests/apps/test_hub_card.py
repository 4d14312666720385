import shutil

import pytest
from huggingface_hub import ModelCard

from afpe_monai.bundle.folder import Bundle, shipped_bundles
from afpe_monai.files import read_json, write_json
from afpe_monai.zoo.pack import hub_card


@pytest.mark.parametrize(
    ("weights", "facts", "licence", "name"),
    [
        ("shipped", {}, "apache-2.0", None),
        ("trained", {}, "unknown", None),
        ("trained", {"synthetic": True}, "apache-2.0", None),
        ("trained", {"synthetic": True, "backbone": {"name": "any"}}, "unknown", None),
        ("trained", {"weights_licence": "CC BY-NC-SA 4.0"}, "cc-by-nc-sa-4.0", None),
        ("trained", {"weights_licence": 'Ours: "no sharing"'}, "other", "ours-no-sharing"),
    ],
)
def test_weights_are_apache_only_if_they_owe_nothing_to_data(tmp_path, weights, facts, licence, name):
    bundle = Bundle(shutil.copytree(shipped_bundles()["organ3d_afpe"].root, tmp_path / "run"))
    if weights == "trained":
        bundle.weights.write_bytes(b"other weights")
    metadata = read_json(bundle.config("metadata"))
    metadata["afpe_monai"] |= facts
    write_json(bundle.config("metadata"), metadata)
    header = ModelCard(hub_card(bundle).decode()).data
    assert (header.license, header.license_name) == (licence, name)
