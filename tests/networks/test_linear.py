import pytest
import torch
from torch.profiler import profile

from afpe_monai.networks import blocks
from afpe_monai.networks.blocks import Linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def slow_mkl(monkeypatch):
    monkeypatch.setattr(blocks, "mkl_is_slow", lambda: True)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_onednn_gives_the_product(bias, mode):
    layer, tokens = Linear(256, 300, bias), torch.randn(3, 7, 256)[:, ::2]
    with mode(), profile() as profiler:
        output = layer(tokens)
    assert "mkldnn::_linear_pointwise" in {event.key for event in profiler.key_averages()}
    expected = tokens.double() @ layer.weight.double().T + (layer.bias if bias else 0)
    torch.testing.assert_close(output, expected.float())


def test_training_autocast_and_exports_keep_the_usual_operator():
    layer, tokens = Linear(256, 256), torch.randn(2, 256)
    assert layer(tokens).requires_grad
    with torch.no_grad():
        graphs = torch.jit.script(layer).graph, torch.jit.trace(layer, tokens).graph
        assert "mkldnn" not in str([*graphs, str(torch.export.export(layer, (tokens,)))])
        with torch.autocast("cpu", torch.bfloat16):
            assert layer(tokens).dtype == torch.bfloat16
