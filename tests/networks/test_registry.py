import monai
import pytest
from monai.bundle import ConfigParser

import afpe_monai


@pytest.mark.parametrize("prefix", ["", "monai.networks.nets."])
@pytest.mark.parametrize(("name", "options"), [("AFPEViT", {"num_layers": 1}), ("FeretMLP", {})])
def test_networks_resolve_in_configs(prefix, name, options):
    network = ConfigParser({"net": {"_target_": prefix + name, **options}}).get_parsed_content("net")
    assert type(network) is getattr(afpe_monai, name) is getattr(monai.networks.nets, name)
