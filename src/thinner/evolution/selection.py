"""Strategies that keep the best points and forget the rest."""

import numpy as np
from pydantic import Field

from thinner.evolution.base import Array, Evolution, Settings
from thinner.registry import register


class EliteSettings(Settings):
    """The options of the strategies that keep the best of each generation."""

    elite: float = Field(default=0.25, gt=0, le=1)
    """The share of a generation that is kept. At least two points are."""


@register("simple-es", "evolution", paper="Evolutionsstrategie, Rechenberg 1973")
class SimpleES(Evolution):
    """Sample around the mean with a fixed sigma, and move the mean to the best sample."""

    def update(self, noise: Array, points: Array, fitness: Array) -> None:
        self.mean = points[fitness.argmax()].copy()


@register("simple-ga", "evolution", paper="Adaptation in Natural and Artificial Systems, Holland 1975")
class SimpleGA(Evolution):
    """Keep the elites. A child takes each gene from one of two of them, plus noise of a fixed sigma."""

    Options, population_factor, learned = EliteSettings, 2, ("mean", "elites", "scores")

    def start(self) -> None:
        self.elites, self.scores = self.mean[None].copy(), np.array([-np.inf])

    def sample(self, noise: Array, random: np.random.Generator) -> Array:
        parents = self.elites[random.integers(len(self.elites), size=(2, self.population))]
        return np.where(random.random(noise.shape) < 0.5, *parents) + self.sigma * noise

    def update(self, noise: Array, points: Array, fitness: Array) -> None:
        pool, scores = np.vstack([self.elites, points]), np.append(self.scores, fitness)
        kept = _best(scores, self.options.elite * self.population)
        self.elites, self.scores = pool[kept], scores[kept]
        self.mean = self.elites[0].copy()


@register(
    "eda",
    "evolution",
    paper="From Recombination of Genes to the Estimation of Distributions, Muehlenbein 1996",
)
class EDA(Evolution):
    """Refit a Gaussian with a full covariance to the elites, by maximum likelihood.

    It narrows quickly, so it needs a large population and a sigma that covers the optimum.
    """

    Options, population_factor, learned = EliteSettings, 16, ("mean", "covariance")

    def start(self) -> None:
        self.covariance = np.diag(self.sigma**2)

    def sample(self, noise: Array, random: np.random.Generator) -> Array:
        variances, axes = np.linalg.eigh(self.covariance)
        return self.mean + (noise * np.sqrt(variances.clip(0))) @ axes.T

    def update(self, noise: Array, points: Array, fitness: Array) -> None:
        elites = points[_best(fitness, self.options.elite * self.population)]
        self.mean = elites.mean(0)
        self.covariance = (elites - self.mean).T @ (elites - self.mean) / len(elites)


def _best(fitness: Array, count: float) -> np.ndarray:
    return np.argsort(-fitness, kind="stable")[: max(2, round(count))]
