"""Strategies that follow the plain or the natural gradient of the expected fitness under a Gaussian."""

from math import log, sqrt
from typing import ClassVar

import numpy as np
from pydantic import Field
from scipy.special import ndtr

from thinner.evolution.base import Array, Evolution, GradientSettings, Settings
from thinner.registry import register

_MOST_CHANGE = 0.2
"""The share by which a generation may change sigma, so that sigma stays positive."""
_NES_PAPER = "Natural Evolution Strategies, Wierstra 2014"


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


@register("nes", "evolution", paper=_NES_PAPER)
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


@register("fitness-shaping", "evolution", paper=_NES_PAPER)
class ShapedNES(NES):
    """`nes` on utilities of the ranks, so that no monotone transform of the fitness changes anything.

    The k-th best counts for a_k / sum(a) - 1/n, where a_k = max(0, ln(n/2 + 1) - ln k).
    """

    population_factor = 1

    def weights(self, fitness: Array) -> Array:
        return utilities(fitness)


@register("xnes", "evolution", paper=_NES_PAPER)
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


@register("snes", "evolution", paper=_NES_PAPER)
class SNES(Diagonal):
    """Separable NES: m += sigma sum u s, and sigma = sigma exp(rate / 2 sum u (s^2 - 1)), by coordinate.

    The rate is (3 + ln d) / (5 sqrt d). A generation takes time in d, so it suits thousands of dimensions.
    """

    def update(self, noise: Array, points: Array, fitness: Array) -> None:
        weights = utilities(fitness)
        self.mean = self.mean + self.rate * self.sigma * (weights @ noise)
        self.sigma = self.sigma * np.exp(self.sigma_rate / 2 * (weights @ np.square(noise)))


@register("adaptation-sampling", "evolution", paper=_NES_PAPER)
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


def standardised(fitness: Array) -> Array:
    """Subtract the mean fitness, and divide by the standard deviation."""
    centred = fitness / (abs(fitness).max() or 1)
    centred -= centred.mean()
    return centred / (centred.std() or 1)


def centred_ranks(fitness: Array) -> Array:
    """Spread the ranks evenly from -1/2 for the worst to 1/2 for the best."""
    return _by_rank(fitness, np.arange(len(fitness)) / (len(fitness) - 1)) - 0.5


def utilities(fitness: Array) -> Array:
    """Give the k-th best a_k / sum(a) - 1/n, where a_k = max(0, ln(n/2 + 1) - ln k)."""
    count = len(fitness)
    shares = np.maximum(0, np.log((count / 2 + 1) / np.arange(count, 0, -1)))
    return _by_rank(fitness, shares / shares.sum()) - 1 / count


def _by_rank(fitness: Array, weights: Array) -> Array:
    """Hand out `weights` from the worst to the best. Ties share theirs, so a plateau pulls nowhere."""
    ordered, sums = np.sort(fitness), np.append(0, weights.cumsum())
    first, last = ordered.searchsorted(fitness, "left"), ordered.searchsorted(fitness, "right")
    return (sums[last] - sums[first]) / (last - first)
