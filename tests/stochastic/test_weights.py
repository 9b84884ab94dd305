"""Gaussian weights, and the prior over kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import MultivariateNormal, Normal, kl_divergence

import thinner
from tests.compression.models import same_state
from thinner.core.batches import Batch
from thinner.graph import Graph
from thinner.graph.layers import find_layers
from thinner.stochastic import KernelPrior, WeightPrior
from thinner.stochastic.kernel_prior import kl_bound
from thinner.stochastic.variables import GaussianWeights

EDGE = torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]])


def network():
    return nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 1), nn.Flatten())


def likeness(kernels):
    return float(F.cosine_similarity(kernels.detach().reshape(-1, 9), EDGE.view(1, 9)).abs().mean())


@pytest.fixture(scope="module")
def prior():
    torch.manual_seed(0)
    source = network()
    source[0].weight.data = EDGE * torch.randn(16, 8, 1, 1) + 0.05 * torch.randn(16, 8, 3, 3)
    return KernelPrior.fit(source, steps=200)


@pytest.mark.parametrize("layer", [nn.Linear(3, 2), nn.Conv1d(3, 2, 3, stride=2, padding=1)])
def test_outputs_vary_as_if_the_weights_were_drawn(layer):
    torch.manual_seed(0)
    x = torch.randn(1, 3, 3)
    weights = GaussianWeights(layer, find_layers(Graph(layer, Batch((x,)))))
    (log_variance,) = weights.log_variances.values()
    log_variance.data.uniform_(-3, 0)
    squared = {"weight": log_variance.exp(), "bias": torch.zeros(2)}
    with weights.sampling(lambda: True):
        drawn, copied = layer(x.expand(20_000, -1, -1)), copy.deepcopy(layer)(x)
    assert torch.equal(copied, layer(x)) and torch.allclose(drawn.mean(0), layer(x)[0], atol=0.05)
    assert torch.allclose(drawn.var(0), torch.func.functional_call(layer, squared, x.square())[0], rtol=0.05)


def test_an_interrupt_within_a_pass_leaves_no_noise():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, x = network(), torch.randn(2, 8, 4, 4)
    weights, want = GaussianWeights(model, find_layers(Graph(model, Batch((x,))))), model(x)
    with (
        pytest.raises(KeyboardInterrupt),
        weights.sampling(lambda: True),
        model[1].register_forward_hook(interrupt),
    ):
        model(x)
    assert torch.equal(model(x), want)


def test_the_bound_is_tight_at_the_true_posterior_of_a_linear_decoder():
    torch.manual_seed(0)
    line, noise = torch.tensor([[1.0, -2.0, 0.5]]), 0.5
    mean, std = torch.tensor([0.3, -1.0, 0.2]), torch.tensor([0.4, 0.2, 0.6])
    prior = MultivariateNormal(torch.zeros(3), line.T @ line + noise**2 * torch.eye(3))
    exact = kl_divergence(MultivariateNormal(mean, std.square().diag()), prior).item()
    variance = 1 / (1 + line.square().sum() / noise**2)

    def bound(shift):
        def encode(w):
            return Normal(w @ line.T * variance / noise**2 + shift, variance.sqrt().expand(len(w), 1))

        rows = (part.expand(100_000, 3) for part in (mean, std))
        return kl_bound(*rows, encode, lambda z: Normal(z @ line, noise)).mean().item()

    assert bound(0) == pytest.approx(exact, abs=0.02) and bound(0.2) > exact + 0.3


def test_a_model_is_initialised_with_kernels_like_the_trained_ones(prior, tmp_path):
    model, state = network(), torch.get_rng_state()
    drawn = prior.initialise(model)
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(drawn[2].weight, model[2].weight)
    assert likeness(drawn[0].weight) > 0.8 > 0.4 > likeness(model[0].weight)
    assert drawn[0].weight.norm().item() == pytest.approx(model[0].weight.norm().item(), rel=1e-4)
    thinner.save(prior, tmp_path)
    assert same_state(thinner.load(tmp_path, KernelPrior()).initialise(model), drawn)


def test_as_a_prior_it_draws_kernels_towards_them(prior):
    torch.manual_seed(0)
    model, x, y = network(), torch.randn(8, 8, 3, 3), torch.randint(4, (8,))
    optimizer, hook = torch.optim.Adam(model.parameters(), 0.005), WeightPrior(prior, x, samples=8)
    with thinner.Run(model, optimizer, [hook], steps=40) as run:
        for _ in range(40):
            optimizer.zero_grad()
            run.loss(F.cross_entropy(model(x), y)).backward()
            optimizer.step()
        run.load_state_dict(copy.deepcopy(run.state_dict()))
    assert likeness(model[0].weight) > 0.7 and torch.equal(model(x), model(x))


def test_a_model_without_such_kernels():
    with pytest.raises(thinner.ThinnerError, match=r"no 5x5 kernels\. Its sizes are: 1x1, 3x3"):
        KernelPrior.fit(network(), size=5)
