import pytest
import torch

from afpe_monai.networks.dropout import Dropout


@pytest.mark.parametrize("rate", [0.1, 0.7])
def test_each_quarter_of_a_random_word_drops_at_the_rate_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    values = torch.ones(50_001, 4, requires_grad=True)
    output = Dropout(rate)(values)
    output.sum().backward()
    assert output.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-4)
    assert (output == 0).float().mean(dim=0).tolist() == pytest.approx([rate] * 4, abs=0.01)
    assert (output.T.corrcoef() - torch.eye(4)).abs().max() < 0.02
    assert torch.equal(values.grad, output)


def test_evaluation_drops_nothing_also_when_scripted():
    values = torch.rand(7, 3)
    for layer in (Dropout(0.5), torch.jit.script(Dropout(0.5))):
        assert torch.equal(layer.eval()(values), values)
