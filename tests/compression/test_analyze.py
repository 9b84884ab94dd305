import pytest
import torch
from torch import nn

import thinner
from tests.compression.models import Net, noise, transformer


def test_groups_and_the_smallest_size():
    torch.manual_seed(0)
    model, data = Net().eval(), noise(16, 1, 8, 8)
    analysis = thinner.analyze(model, data[0][:1])
    assert [(g.name, g.width, g.step) for g in analysis.groups] == [
        (name, 24, 1) for name in ("stem", "blocks.0.conv1", "blocks.1.conv1")
    ]
    inner = analysis.groups[1]
    assert "blocks.0.conv2.weight[1]" in inner.members and inner.exact
    assert inner.macs == pytest.approx(2 * 24 * 24 * 9 * 16 / thinner.measure(model, data[0][:1]).macs)
    assert thinner.compress(model, data, macs=analysis.smallest["macs"] + 1e-6).report.parts
    with pytest.raises(thinner.ThinnerError, match="cannot be met"):
        thinner.compress(model, data, macs=analysis.smallest["macs"] - 1e-6)


def test_heads_have_their_size_as_step():
    analysis = thinner.analyze(transformer("BertModel", intermediate_size=48), torch.ones(1, 5).long())
    heads = next(group for group in analysis.groups if "query" in group.name)
    assert (heads.width, heads.step) == (4, 8)


def test_an_op_without_a_rule_is_named():
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.fft.fft(x).real

    model = nn.Sequential(nn.Linear(4, 8), Spectrum(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    analysis = thinner.analyze(model, torch.ones(1, 4))
    assert [group.name for group in analysis.groups] == ["2"]
    assert analysis.frozen[0].frozen.module == "1" and "fft" in analysis.frozen[0].frozen.op
    assert "fft" in str(analysis) and "fft" in analysis.to_json()
