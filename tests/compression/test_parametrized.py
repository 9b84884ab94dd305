import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import thinner

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")


class Bounded(nn.Module):
    def forward(self, weight):
        return weight.tanh()


class Outer(nn.Module):
    def right_inverse(self, weight):
        return weight[:, :1].clone(), weight[:1].clone()

    def forward(self, column, row):
        return column @ row


STYLES = {
    "weight_norm": parametrizations.weight_norm,
    "old weight_norm": nn.utils.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "old spectral_norm": nn.utils.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "own": lambda layer: parametrize.register_parametrization(layer, "weight", Bounded()),
    "mask": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
}
DATA = list(torch.randn(128, 12, generator=torch.Generator().manual_seed(0)).split(32))


def net(wrap=lambda layer: layer):
    layers = nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 3)
    return nn.Sequential(*(wrap(m) if isinstance(m, nn.Linear) else m for m in layers)).eval()


def folded_copy(model):
    folded = net()
    model(DATA[0])  # hooks compute their weights as the model runs
    for index in (0, 2, 4):
        folded[index].weight.copy_(model[index].weight)
        folded[index].bias.copy_(model[index].bias)
    return folded


@torch.no_grad()
@pytest.mark.parametrize("wrap", STYLES.values(), ids=STYLES)
def test_the_result_is_that_of_the_folded_model_and_loads_onto_the_original(wrap, tmp_path):
    model, x = net(wrap), DATA[0]
    before, folded = model(x), folded_copy(model)
    result, wanted = (thinner.compress(m, DATA, macs=0.5) for m in (model, folded))
    assert torch.allclose(result.model(x), wanted.model(x), atol=1e-5)
    assert torch.equal(model(x), before) and torch.equal(copy.deepcopy(result.model)(x), result.model(x))
    assert all(parameter.requires_grad for parameter in result.model.parameters())

    result.save(tmp_path / "small")
    loaded = thinner.load(tmp_path / "small", net(wrap))
    loaded.load_state_dict(result.model.state_dict())
    assert torch.equal(pickle.loads(pickle.dumps(loaded))(x), result.model(x))


def test_ignored_modules_and_compact_parametrizations_stay():
    model = net(parametrizations.weight_norm)
    model[0] = parametrize.register_parametrization(nn.Linear(12, 48), "weight", Outer())
    small = thinner.compress(model, DATA, macs=0.8, ignore="4").model
    assert [parametrize.is_parametrized(small[index]) for index in (0, 2, 4)] == [True, False, True]


def test_code_that_reads_the_parts_of_a_weight_keeps_them():
    class Reader(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * self[4].weight_g.mean()

    assert thinner.compress(Reader(*net(nn.utils.weight_norm)), DATA, macs=0.8).model(DATA[0]).shape == (
        32,
        3,
    )


def test_sparsify_reaches_weight_normed_layers():
    sparse = thinner.sparsify(net(parametrizations.weight_norm), DATA, 0.5, method="magnitude").model
    weights = torch.cat([sparse[index].weight.flatten() for index in (0, 2, 4)])
    assert float((weights == 0).float().mean()) == pytest.approx(0.5, abs=0.01)


@torch.no_grad()
@pytest.mark.parametrize("rounds", [1, 2])
@pytest.mark.parametrize("style", [style for style in STYLES if "norm" in style])
def test_prune_keeps_the_norm_and_the_weights_that_it_computes(style, rounds):
    model = net(STYLES[style])
    for parameter in model.parameters():
        parameter.mul_(torch.randn_like(parameter))
    small, wanted = (thinner.prune(m, DATA[0], 0.4, rounds=rounds) for m in (model, folded_copy(model)))
    assert small.state_dict().keys() == model.state_dict().keys()
    assert torch.allclose(small(DATA[1]), wanted(DATA[1]), rtol=1e-3, atol=1e-4)
