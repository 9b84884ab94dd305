"""Strategies that follow the gradient of the expected fitness under a diagonal Gaussian."""

from math import log, sqrt
from typing import ClassVar

import numpy as np
from pydantic import Field

from thinner.evolution.base import Array, Evolution, GradientSettings, Settings
from thinner.evolution.shaping import centred_ranks, standardised
from thinner.registry import register

_MOST_CHANGE = 0.2
"""The share by which a generation may change sigma, so that sigma stays positive."""


class Diagonal(Evolution):
    """A strategy that learns a mean and a sigma for each coordinate."""

    Options = GradientSettings
    rate_factor: ClassVar[float] = 1.0
    """The mean's default learning rate. Sigma's is (3 + ln d) / (5 sqrt d) times as large."""

    def start(self) -> None:
        slower = (3 + log(self.dimension)) / (5 * sqrt(self.dimension))
        self.rate, self.sigma_rate = self.options.rates(self.rate_factor, self.rate_factor * slower)

    def step(self, mean_gradient: Array, sigma_gradient: Array) -> None:
        """Move along gradients that are in units of sigma."""
        self.mean = self.mean + self.rate * self.sigma * mean_gradient
        self.sigma = self.sigma * (1 + (self.sigma_rate * sigma_gradient).clip(-_MOST_CHANGE, _MOST_CHANGE))


@register(
    "reinforce-es",
    "evolution",
    paper="Simple Statistical Gradient-Following Algorithms for Connectionist Reinforcement Learning, "
    "Williams 1992",
)
class ReinforceES(Diagonal):
    """Follow the mean of f dlog p: (z - m) / sigma^2 for m, and ((z - m)^2 - sigma^2) / sigma^3 for sigma.

    The step is in proportion to sigma^2, as the paper advises. The fitness is standardised, and sigma changes
    by at most a fifth at a time.
    """

    population_factor = 2

    def update(self, noise: Array, points: Array, fitness: Array) -> None:
        mean_gradient, sigma_gradient = search_gradient(noise, 1.0, standardised(fitness))
        self.step(mean_gradient, sigma_gradient / 2)


def search_gradient(noise: Array, sigma: Array | float, fitness: Array) -> tuple[Array, Array]:
    """Estimate the gradient of the expected fitness at m + sigma noise, for m and for sigma."""
    weights = fitness / len(fitness)
    return weights @ noise / sigma, (weights @ np.square(noise) - weights.sum()) / sigma


@register("pepg", "evolution", paper="Parameter-Exploring Policy Gradients, Sehnke 2010")
class PEPG(Diagonal):
    """Try m + e and m - e. Their difference moves m along e, and their mean moves sigma.

    dm ~ e (f+ - f-) / 2, and dsigma ~ ((f+ + f-) / 2 - baseline) (e^2 - sigma^2) / sigma. Centred ranks stand
    for the fitness, so the baseline is their mean of zero. Sigma changes by at most a fifth at a time.
    """

    population_factor, mirrored, rate_factor = 2, True, 2.0

    def update(self, noise: Array, points: Array, fitness: Array) -> None:
        pairs = len(noise) // 2
        plus, minus = centred_ranks(fitness).reshape(2, pairs) / (2 * pairs)
        self.step((plus - minus) @ noise[:pairs], (plus + minus) @ np.square(noise[:pairs]))


class _FixedSigmaSettings(Settings):
    rate: float = Field(default=1.0, gt=0)
    """The step is this, times sigma^2, times the gradient."""
    ranked: bool = True
    """Whether centred ranks stand for the fitness."""


@register(
    "openai-es",
    "evolution",
    paper="Evolution Strategies as a Scalable Alternative to Reinforcement Learning, Salimans 2017",
)
class OpenAIES(Evolution):
    """With a fixed sigma, follow g = sum f_i s_i / (n sigma) over mirrored noise s and centred ranks f.

    Under torchrun, each process of `maximize` makes the noise from the seed, and they exchange only the
    fitness values. The step is plain gradient ascent, where the paper's code uses Adam and weight decay.
    """

    Options, population_factor, mirrored = _FixedSigmaSettings, 2, True

    def update(self, noise: Array, points: Array, fitness: Array) -> None:
        weights = centred_ranks(fitness) if self.options.ranked else fitness
        gradient = weights @ noise / (self.population * self.sigma)
        self.mean = self.mean + self.options.rate * self.sigma**2 * gradient
