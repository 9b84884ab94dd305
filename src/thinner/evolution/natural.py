"""Natural evolution strategies, which measure a step by how much it changes the distribution."""

from math import log, sqrt
from typing import ClassVar

import numpy as np
from scipy.special import ndtr

from thinner.evolution.base import Array, Evolution, GradientSettings
from thinner.evolution.gradients import Diagonal
from thinner.evolution.shaping import standardised, utilities
from thinner.registry import register

_PAPER = "Natural Evolution Strategies, Wierstra 2014"


class _FullCovariance(Evolution):
    """A strategy that samples z = m + A s, where A is `factor` and s is standard normal noise."""

    Options = GradientSettings
    learned: ClassVar[tuple[str, ...]] = ("mean", "factor")

    def start(self) -> None:
        self.factor = np.diag(self.sigma)
        sigma_rate = 0.6 * (3 + log(self.dimension)) / self.dimension**1.5
        self.rate, self.sigma_rate = self.options.rates(1, sigma_rate)

    def sample(self, noise: Array, random: np.random.Generator) -> Array:
        return self.mean + noise @ self.factor.T


def natural_gradient(noise: Array, weights: Array) -> tuple[Array, Array]:
    """Return sum u s for the mean and sum u (s s^T - I) for the covariance, in the noise's coordinates."""
    return weights @ noise, (noise.T * weights) @ noise - weights.sum() * np.eye(noise.shape[1])


@register("nes", "evolution", paper=_PAPER)
class NES(_FullCovariance):
    """Step the mean and the covariance's Cholesky factor by inv(F) times the search gradient.

    F = E[dlog p dlog p^T] is the Gaussian's exact Fisher matrix, where the paper's first algorithm estimates
    it from the samples. The fitness is standardised.
    """

    population_factor = 2

    def weights(self, fitness: Array) -> Array:
        """Return the weight of each sample's dlog p."""
        return standardised(fitness) / len(fitness)

    def update(self, noise: Array, points: Array, fitness: Array) -> None:
        mean_gradient, covariance_gradient = natural_gradient(noise, self.weights(fitness))
        factor_gradient = np.tril(covariance_gradient) - np.diag(covariance_gradient.diagonal()) / 2
        self.mean = self.mean + self.rate * self.factor @ mean_gradient
        self.factor = self.factor + self.sigma_rate * self.factor @ factor_gradient


@register("fitness-shaping", "evolution", paper=_PAPER)
class ShapedNES(NES):
    """`nes` on utilities of the ranks, so that no monotone transform of the fitness changes anything.

    The k-th best counts for a_k / sum(a) - 1/n, where a_k = max(0, ln(n/2 + 1) - ln k).
    """

    population_factor = 1

    def weights(self, fitness: Array) -> Array:
        return utilities(fitness)


@register("xnes", "evolution", paper=_PAPER)
class XNES(_FullCovariance):
    """Exponential NES: z = m + A s, m += A sum u s, and A = A expm(rate M / 2) for M = sum u (s s^T - I).

    The paper writes A as sigma B with det B = 1, and gives both one rate, 0.6 (3 + ln d) / d^1.5. Then the
    trace of M scales sigma and the rest shapes B. A generation takes time in d^3.
    """

    def update(self, noise: Array, points: Array, fitness: Array) -> None:
        self.step(*natural_gradient(noise, utilities(fitness)))

    def step(self, mean_gradient: Array, covariance_gradient: Array) -> None:
        """Move along the natural gradient."""
        values, axes = np.linalg.eigh(covariance_gradient)
        self.mean = self.mean + self.rate * self.factor @ mean_gradient
        self.factor = self.factor @ (axes * np.exp(self.sigma_rate / 2 * values)) @ axes.T


@register("snes", "evolution", paper=_PAPER)
class SNES(Diagonal):
    """Separable NES: m += sigma sum u s, and sigma = sigma exp(rate / 2 sum u (s^2 - 1)), by coordinate.

    The rate is (3 + ln d) / (5 sqrt d). A generation takes time in d, so it suits thousands of dimensions.
    """

    def update(self, noise: Array, points: Array, fitness: Array) -> None:
        weights = utilities(fitness)
        self.mean = self.mean + self.rate * self.sigma * (weights @ noise)
        self.sigma = self.sigma * np.exp(self.sigma_rate / 2 * (weights @ np.square(noise)))


@register("adaptation-sampling", "evolution", paper=_PAPER)
class AdaptiveXNES(XNES):
    """`xnes` that raises the rate of sigma while a last update of 1.5 times the size would have done better.

    Each sample is weighted by how much likelier that update would have made it, and a weighted Mann-Whitney
    test compares the weighted ranks with the plain ones. The rate of the shape B stays.
    """

    learned = (*XNES.learned, "scale_rate", "forgone")

    def start(self) -> None:
        super().start()
        self.scale_rate, self.forgone = self.sigma_rate, 0.0
        """`forgone` is the logarithm of the factor by which the larger update's sigma would differ."""

    def update(self, noise: Array, points: Array, fitness: Array) -> None:
        if self.forgone:
            squares = np.square(noise).sum(1)
            ratios = np.exp(squares / 2 * -np.expm1(-2 * self.forgone) - self.dimension * self.forgone)
            weights = ratios[fitness.argsort()]
            self.scale_rate = adapted(self.scale_rate, self.sigma_rate, weights, self.dimension)
        mean_gradient, covariance_gradient = natural_gradient(noise, utilities(fitness))
        self.step(mean_gradient, covariance_gradient)
        growth = covariance_gradient.trace() / (2 * self.dimension)
        self.factor *= np.exp((self.scale_rate - self.sigma_rate) * growth)
        self.forgone = float(0.5 * self.scale_rate * growth)


def adapted(rate: float, first: float, weights: Array, dimension: int) -> float:
    """Return the next rate, given the samples' importance weights from the worst to the best."""
    count, total = len(weights), weights.sum()
    wins = weights @ (np.arange(count) + 0.5)
    confidence = ndtr((wins - count * total / 2) / sqrt(count * total * (count + total + 1) / 12))
    return min(1.0, 1.1 * rate) if confidence >= 0.5 - 1 / (3 * (dimension + 1)) else 0.9 * rate + 0.1 * first
