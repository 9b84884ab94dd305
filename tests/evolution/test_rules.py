"""Each evolution strategy's own rule."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.autograd.functional import hessian, jacobian
from torch.distributions import MultivariateNormal, kl_divergence

from thinner.evolution import (
    CMAES,
    EDA,
    NES,
    PEPG,
    SNES,
    XNES,
    AdaptiveXNES,
    OpenAIES,
    ShapedNES,
    SimpleES,
    SimpleGA,
)
from thinner.evolution.gradients import adapted, search_gradient, standardised, utilities


def bowl(points):
    return -np.square(points).sum(-1)


def evolved(search, f, generations=1):
    for _ in range(generations):
        points = search.ask()
        search.tell(points, f(points))
    return search


def test_simple_es_moves_to_the_best_sample():
    points = (search := SimpleES([3, 3])).ask()
    assert_array_equal(evolved(search, bowl).mean, points[bowl(points).argmax()])


def test_simple_ga_never_loses_its_best_and_crosses_its_elites():
    search = SimpleGA(np.ones(5))
    bests = [bowl(evolved(search, bowl).mean) for _ in range(20)]
    assert bests == sorted(bests) and bests[-1] > bests[0]
    children = search.sample(np.zeros((search.population, 5)), np.random.default_rng(0))
    inherited = children[:, None] == search.elites
    assert inherited.any(1).all() and not inherited.all(2).any(1).all()


def test_eda_fits_the_elites():
    points = (search := EDA([1, 2, 3], population=40)).ask()
    elites = points[bowl(points).argsort()[-10:]]
    assert_allclose(evolved(search, bowl).mean, elites.mean(0))
    assert_allclose(search.covariance, np.cov(elites.T, bias=True))


def test_cma_learns_the_inverse_hessian_of_a_rotated_ellipsoid():
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(5, 5)))[0]
    curvature = rotation * np.logspace(0, 6, 5) @ rotation.T
    search = evolved(CMAES(np.ones(5)), lambda x: -((x @ curvature) * x).sum(1), 250)
    spectrum = np.linalg.eigvals(search.library_state["_C"] @ curvature).real
    assert search.best_value > -1e-10 and spectrum.max() / spectrum.min() < 20


def test_the_search_gradient_of_a_parabola():
    noise, mean, sigma = np.random.default_rng(0).normal(size=(400_000, 1)), 1.5, 0.7
    assert_allclose(
        search_gradient(noise, sigma, bowl(mean + sigma * noise)), [[-2 * mean], [-2 * sigma]], 0.04
    )


def test_pepg_keeps_the_mean_of_an_even_function_and_narrows():
    search = evolved(PEPG(np.zeros(4)), bowl, 10)
    assert not search.mean.any() and (search.sigma < 1).all()


def test_openai_es_estimates_the_slope_of_a_plane():
    slope = np.array([2.0, -1.0])
    search = evolved(OpenAIES([5, 5], 0.5, population=40_000, ranked=False), lambda x: x @ slope)
    assert_allclose((search.mean - 5) / 0.5**2, slope, atol=0.05)


def test_nes_steps_by_the_inverse_fisher_matrix():
    search = evolved(NES([1.0, -2.0], [1, 2], rate=0.3, sigma_rate=0.3), bowl, 3)
    lower = np.tril_indices(2)

    def parameters():
        return torch.tensor([*search.mean, *search.factor[lower]])

    def gaussian(theta):
        factor = theta.new_zeros(2, 2).index_put(tuple(map(torch.tensor, lower)), theta[2:])
        return MultivariateNormal(theta[:2], factor @ factor.T)

    before, points = parameters(), search.ask()
    scores = jacobian(lambda theta: gaussian(theta).log_prob(torch.tensor(points)), before)
    gradient = torch.tensor(standardised(bowl(points))) @ scores / len(points)
    fisher = hessian(lambda theta: kl_divergence(gaussian(before), gaussian(theta)), before)
    evolved(search, bowl)
    assert_allclose(parameters() - before, 0.3 * torch.linalg.solve(fisher, gradient), atol=1e-10)


def test_utilities_by_hand_and_with_ties():
    assert_allclose(utilities(np.array([9.0, 5, 1, -3])), [0.4804, 0.0196, -0.25, -0.25], atol=1e-4)
    assert_allclose(utilities(np.array([5.0, 1, 5, -3])), [0.25, -0.25, 0.25, -0.25])


@pytest.mark.parametrize("kind", [ShapedNES, XNES, SNES, AdaptiveXNES])
def test_a_monotone_transform_changes_nothing(kind):
    plain, warped = (evolved(kind([1, 2, 3]), f, 20) for f in (bowl, lambda x: np.cbrt(bowl(x)) + 4))
    assert_array_equal(plain.ask(), warped.ask())


def test_xnes_scales_by_the_trace_alone_so_its_shape_keeps_determinant_one():
    search, sigma = XNES([1, 2, 3]), 1.0
    for _ in range(20):
        points = search.ask()
        noise = np.linalg.solve(search.factor, (points - search.mean).T).T
        sigma *= np.exp(search.sigma_rate / 2 * utilities(bowl(points)) @ (np.square(noise).mean(1) - 1))
        evolved(search, bowl)
    assert_allclose(np.linalg.det(search.factor / sigma), 1)
    assert not np.allclose(search.factor / sigma, np.eye(3), atol=0.05)


def test_snes_follows_a_rescaling_of_the_axes():
    scale = np.array([0.01, 1, 300])
    plain, scaled = (
        evolved(SNES(np.ones(3)), bowl, 30),
        evolved(SNES(scale, scale), lambda x: bowl(x / scale), 30),
    )
    assert_allclose(scaled.ask() / scale, plain.ask())


def test_adaptation_sampling_speeds_up_when_the_best_are_likelier():
    rising = np.linspace(0.2, 1.8, 10)
    assert adapted(0.5, 0.1, rising, 10) == pytest.approx(0.55) and adapted(0.95, 0.1, rising, 10) == 1
    assert adapted(0.5, 0.1, rising[::-1], 10) == pytest.approx(0.46)
    plain, adaptive = (evolved(kind(np.ones(8)), bowl, 150).best_value for kind in (XNES, AdaptiveXNES))
    assert adaptive > plain / 10
