"""CMA-ES, by the cmaes library."""

from typing import Any

import numpy as np
from cmaes import CMA

from thinner.evolution.base import Array, Evolution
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
