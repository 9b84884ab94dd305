"""The verb `maximize`, which runs an evolution strategy on a black-box function."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from thinner.core import distributed
from thinner.core.errors import ThinnerError, check_count
from thinner.core.progress import track
from thinner.evolution.base import Array, DivergedError, Evolution, as_vector, evolution_of
from thinner.evolution.trials import Trials
from thinner.training.replicas import true_everywhere

log = logging.getLogger(__name__)

_MOST_FOR_CMA = 100
"""Past so many dimensions, a full covariance takes too long to learn and to decompose."""


@dataclass(frozen=True)
class Optimum:
    """The best point that a search evaluated."""

    x: Array
    value: float
    evaluations: int
    failures: int
    first_failure: str | None
    history: Array = field(repr=False)
    """Every trial's fitness in order, NaN where it failed."""


def maximize(
    f: Callable[[Array], Any],
    x0: ArrayLike,
    sigma: ArrayLike = 1.0,
    *,
    evaluations: int = 1000,
    method: str | type[Evolution] | None = None,
    bounds: tuple[ArrayLike, ArrayLike] | None = None,
    vectorized: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    seed: int = 0,
    **options: Any,
) -> Optimum:
    """Search for the point at which a black-box function is highest. Under torchrun, processes share trials.

    Args:
        f: From one NumPy point to a number. If it raises or is not finite, only that trial fails.
        x0: The first point to try, and the centre of the first generation.
        sigma: About how far the optimum is from `x0` along a coordinate: one number, or one for each.
        evaluations: How many points to try. A search that runs off to infinity ends sooner, with a warning.
        method: An id from `thinner.methods("evolution")`. By default "cma-es", or past 100 dimensions "snes".
        bounds: A pair (low, high), each one number or one for each coordinate. No point lies outside.
        vectorized: Whether `f` takes an array of shape (points, dimension) and gives a number for each row.
        checkpoint: A file that gets each trial as it ends. The same call resumes from it.
        seed: The same seed gives the same search.
        options: The method's own, such as `population` and `rate`.

    >>> maximize(lambda x: -np.square(x - 3).sum(), [0, 0], evaluations=400).x.round(2)
    array([3., 3.])
    """
    if not callable(f):
        raise ThinnerError(f"f must be a function from a point to a number; got {f!r:.80}.")
    check_count("evaluations", evaluations, 1)
    strategy = evolution_of(method or ("snes" if len(as_vector("x0", x0)) > _MOST_FOR_CMA else "cma-es"))
    search = strategy(x0, sigma, bounds=bounds, seed=distributed.broadcast(seed), **options)
    if not true_everywhere(search.settings == distributed.broadcast(search.settings)):
        raise ThinnerError("The processes differ in x0, sigma, bounds or the method. Give them all the same.")
    trials = Trials(f, search, vectorized, None if checkpoint is None else Path(checkpoint))
    trials.run(search.mean[None])
    for done in track(range(1, evaluations, search.population), "Evolving"):
        try:
            points = search.ask()
        except DivergedError as error:
            log.warning(f"{error} It ends with the best of its {done:,} trials.")
            break
        fitness = trials.run(points[: evaluations - done])
        if len(fitness) == len(points):
            search.tell(points, fitness)
    trials.check_any_passed()
    history = np.array(trials.values)
    return Optimum(
        trials.best_x, trials.best_value, len(history), int(np.isnan(history).sum()), trials.cause, history
    )
