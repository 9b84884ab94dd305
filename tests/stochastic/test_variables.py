"""The building blocks, against their closed forms."""

import pytest
import torch
from torch.distributions import Normal, kl_divergence

from thinner import stochastic
from thinner.core.state import seeded

P = torch.tensor([0.5, 0.0, 0.2, 0.3])
DRAWS = 20_000


@pytest.fixture(autouse=True)
def seed():
    with seeded(0):
        yield


def frequencies(classes):
    return classes.bincount(minlength=len(P)) / len(classes)


def test_reparam_gives_the_gradient_with_less_variance_than_the_score_function():
    mean, std = (torch.full((DRAWS,), value, requires_grad=True) for value in (1.5, 0.5))
    z = stochastic.reparam(mean, std)
    z.square().sum().backward()
    assert [mean.grad.mean(), std.grad.mean()] == pytest.approx([3.0, 1.0], abs=0.06)
    assert mean.grad.var() < (z.square() * (z - mean) / std.square()).var() / 10


def test_gaussian_kl_is_torchs():
    mean, std = torch.randn(50), torch.rand(50) + 0.1
    for prior in (1.0, 0.3):
        found = stochastic.gaussian_kl(mean, std, prior)
        torch.testing.assert_close(found, kl_divergence(Normal(mean, std), Normal(0.0, prior)))
        assert (found >= 0).all()


def test_vae_loss_bounds_the_likelihood_and_is_tight_at_the_posterior():
    x = torch.full((DRAWS, 1), 0.7)
    exact = float(-Normal(0.0, 2**0.5).log_prob(x[0]))
    tight, loose = (
        float(stochastic.vae_loss(x, encode, lambda z: Normal(z, 1.0)).mean())
        for encode in (lambda x: Normal(x / 2, 0.5**0.5), lambda x: Normal(-x, 1.0))
    )
    assert tight == pytest.approx(exact, abs=0.01) and loose > exact + 0.5


def test_gumbel_max_follows_the_probabilities():
    found = frequencies(stochastic.gumbel_max(P.log().expand(DRAWS, -1)))
    assert found == pytest.approx(P, abs=0.015) and found[1] == 0


@pytest.mark.parametrize("temperature", [0.1, 1.0, 10.0])
def test_the_argmax_of_a_soft_sample_follows_the_probabilities(temperature):
    soft = stochastic.gumbel_softmax(P.log().expand(DRAWS, -1), temperature)
    assert frequencies(soft.argmax(-1)) == pytest.approx(P, abs=0.015)


def test_straight_through_is_one_hot_with_the_soft_gradient():
    logits, weights = torch.randn(6, 4, requires_grad=True), torch.randn(6, 4)
    with seeded(1):
        soft = stochastic.gumbel_softmax(logits, 0.5)
    with seeded(1):
        hard = stochastic.st_gumbel(logits, 0.5)
    torch.testing.assert_close(hard, torch.eye(4)[soft.argmax(-1)])
    torch.testing.assert_close(*(torch.autograd.grad((y * weights).sum(), logits) for y in (hard, soft)))


def test_the_log_uniform_kl_falls_to_zero_as_the_noise_grows():
    kl = stochastic.log_uniform_kl(torch.linspace(-10, 20, 200, dtype=torch.float64))
    assert (kl.diff() < 0).all() and 0 < kl[-1] < 1e-8
    assert float(stochastic.log_uniform_kl(torch.tensor(0.0))) == pytest.approx(0.4312, abs=1e-4)
