"""Strategies that keep the best points and forget the rest."""

from typing import Any

import numpy as np
from cmaes import CMA
from pydantic import Field

from thinner.evolution.base import Array, Evolution, Settings
from thinner.registry import register

_RESAMPLINGS = 10


@register("cma-es", "evolution", paper="The CMA Evolution Strategy: A Tutorial, Hansen 2016")
class CMAES(Evolution):
    """Move to a weighted mean of the better half, and adapt the covariance and the step along their paths.

    It calls the cmaes library, whose covariance also learns from the worse half. A point outside the bounds
    is drawn again a few times before it is clipped.
    """

    learned = ("mean", "library_state")

    def start(self) -> None:
        widest, box = self.sigma.max(), np.column_stack(self.bounds) if self.bounds else None
        shape = np.diag((self.sigma / widest) ** 2)
        self._cma = CMA(self.mean, widest, box, _RESAMPLINGS, population_size=self.population, cov=shape)

    @property
    def library_state(self) -> dict[str, Any]:
        """The library's state, without its generator, which is seeded for each generation."""
        return {k: v for k, v in vars(self._cma).items() if not isinstance(v, np.random.RandomState)}

    @library_state.setter
    def library_state(self, state: dict[str, Any]) -> None:
        vars(self._cma).update(state)

    def sample(self, noise: Array, random: np.random.Generator) -> Array:
        self._cma.reseed_rng(int(random.integers(2**32)))
        return np.array([self._cma.ask() for _ in noise])

    def update(self, noise: Array, points: Array, fitness: Array) -> None:
        if fitness.min() < fitness.max():  # on a plateau, the covariance would drift until it is singular
            self._cma.tell(list(zip(points, -fitness, strict=True)))
            self.mean = self._cma.mean.copy()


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
