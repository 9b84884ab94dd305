"""The moments of layers whose gradient lies on a few positions, as behind a class token."""

from functools import partial

import pytest
import torch
from torch import nn

import thinner
from thinner.calibration import statistics
from thinner.core.batches import Batch
from thinner.core.outputs import Outputs
from thinner.graph import Graph
from thinner.graph.layers import find_layers


class Reader(nn.Module):
    """Answers from its first position, or from each."""

    def __init__(self, first_only):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.read = nn.Linear(24, 6), slice(1) if first_only else slice(None)

    def forward(self, x):
        return self.layer(x)[:, self.read]


def moments(model, x):
    batches = [Batch((part,)) for part in x.split(8)]
    (layer,) = find_layers(Graph(model, batches[0]))
    return statistics.gather(model, [layer], batches, Outputs.of(model, batches)).moments[layer]


def noise(samples):
    return torch.randn(samples, 100, 24, generator=torch.Generator().manual_seed(0))


def test_few_rows_find_the_gradient_that_all_rows_give(monkeypatch):
    exact = moments(Reader(first_only=True), noise(64)).gradients
    monkeypatch.setattr(statistics, "rows_wanted", lambda layer: 128)
    drawn = moments(Reader(first_only=True), noise(64)).gradients
    torch.testing.assert_close(drawn.diagonal(), exact.diagonal(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("first_only", [True, False])
def test_an_idle_input_is_taken_for_dead_only_if_many_rows_show_it(first_only):
    x = noise(16).index_fill(2, torch.tensor(0), 0)
    idle, *others = moments(Reader(first_only), x).inputs.diagonal()
    share = idle / torch.stack(others).mean()
    assert share > 0.3 if first_only else share < 0.01


def test_an_output_layer_with_many_classes_keeps_only_a_diagonal_and_loses_little_by_it(monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 300), nn.ReLU(), nn.Linear(300, 24), nn.ReLU(), nn.Linear(24, 300))
    batches = [Batch((x,)) for x in torch.randn(8, 32, 8)]
    verbs = partial(thinner.compress, macs=0.4, refit=False), partial(thinner.sparsify, sparsity=0.5)
    whole = [verb(model, batches).report.agreement.damage for verb in verbs]
    monkeypatch.setattr(statistics, "_MANY_CLASSES", 256)
    layers = find_layers(Graph(model, batches[0]))
    found = statistics.gather(model, layers, batches, Outputs.of(model, batches)).moments
    assert [found[layer].gradients.shape for layer in layers] == [(300, 300), (24, 24), (300,)]
    for verb, damage in zip(verbs, whole, strict=True):
        assert verb(model, batches).report.agreement.damage < 1.5 * damage
