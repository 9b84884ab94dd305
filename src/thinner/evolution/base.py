"""What all evolution strategies share: the checks, the bounds, the noise, and the state."""

from collections.abc import Mapping
from copy import deepcopy
from math import inf, log
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field
from torch import Tensor

from thinner.core.digests import digest_bytes
from thinner.core.errors import ThinnerError, check_count
from thinner.core.resume_file import check_same_run
from thinner.registry import lookup
from thinner.training.options import Options

Array: TypeAlias = NDArray[np.float64]

_FARTHEST = 1e30


class DivergedError(ThinnerError):
    """Raised when a search has no finite points left to offer."""


class Settings(Options):
    """The options of every strategy."""

    population: int | None = Field(default=None, ge=4, le=1_000_000)
    """The points in a generation. By default it grows with the logarithm of the dimension."""


class GradientSettings(Settings):
    """The options of the strategies that follow a gradient. Each strategy has defaults of its own."""

    rate: float | None = Field(default=None, gt=0)
    """The learning rate of the mean."""
    sigma_rate: float | None = Field(default=None, ge=0)
    """The learning rate of the spread."""

    def rates(self, rate: float, sigma_rate: float) -> tuple[float, float]:
        """Return the two learning rates, given their defaults."""
        return self.rate or rate, sigma_rate if self.sigma_rate is None else self.sigma_rate


class Evolution:
    """The ask/tell interface of every evolution strategy. A fitness that is not finite counts as the worst.

    Args:
        x0: The centre of the first generation.
        sigma: The first spread: one number, or one for each coordinate.
        bounds: A pair (low, high) to which points are clipped.
        seed: Each generation's noise follows from this and the generation's number alone.
        options: The strategy's own, such as `population` and `rate`.

    >>> from thinner.evolution import SNES
    >>> search = SNES([3.0, -2.0])
    >>> for _ in range(100):
    ...     points = search.ask()
    ...     search.tell(points, -np.square(points).sum(1))
    >>> search.best_value > -1e-3
    True
    """

    Options: ClassVar[type[Settings]] = Settings
    population_factor: ClassVar[int] = 1
    """The default population is this many times 4 + 3 ln d."""
    mirrored: ClassVar[bool] = False
    """Whether the second half of the noise is minus the first."""
    learned: ClassVar[tuple[str, ...]] = ("mean", "sigma")
    """The attributes that `update` changes."""

    def __init__(
        self,
        x0: ArrayLike,
        sigma: ArrayLike = 1.0,
        *,
        bounds: tuple[ArrayLike, ArrayLike] | None = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        check_count("seed", seed, 0)
        self.seed, self.generation = int(seed), 0
        self.options: Any = self.Options(**options)
        self.mean = as_vector("x0", x0)
        self.sigma = as_vector("sigma", sigma, self.dimension)
        if not (abs(self.mean) < _FARTHEST).all() or not ((self.sigma > 0) & (self.sigma < _FARTHEST)).all():
            raise ThinnerError("x0 must be finite, and sigma finite and above 0.")
        self.bounds = None if bounds is None else _box(bounds, self.mean)
        usual = self.population_factor * (4 + int(3 * log(self.dimension)))
        if self.mirrored:
            usual += usual % 2
        self.population: int = self.options.population or usual
        if self.mirrored and self.population % 2:
            raise ThinnerError(
                f"Points come in mirrored pairs, so population must be even, not {self.population}."
            )
        self.settings = {"method": type(self).__name__, "seed": self.seed, **self.options.model_dump()} | {
            name: digest_bytes(np.array(value, float).tobytes())
            for name, value in (("x0", self.mean), ("sigma", self.sigma), ("bounds", self.bounds or ()))
        }
        """All that the course of the search depends on, besides the fitness."""
        self.best_x, self.best_value = self.mean.copy(), -inf
        self._asked: tuple[Array, Array] | None = None
        self.start()

    @property
    def dimension(self) -> int:
        """The length of a point."""
        return len(self.mean)

    def start(self) -> None:
        """Set up whatever else the strategy learns."""

    def sample(self, noise: Array, random: np.random.Generator) -> Array:
        """Turn standard normal noise of shape (population, dimension) into points."""
        points = noise * self.sigma
        points += self.mean
        return points

    def update(self, noise: Array, points: Array, fitness: Array) -> None:
        """Learn from a generation. Every fitness is finite."""
        raise NotImplementedError

    def ask(self) -> Array:
        """Return the next generation, of shape (population, dimension). It stays the same until `tell`."""
        if self._asked is None:
            random = np.random.Generator(np.random.SFC64([self.seed, self.generation]))
            noise = np.empty((self.population, self.dimension))
            drawn = random.standard_normal(out=noise[: len(noise) // 2] if self.mirrored else noise)
            if self.mirrored:
                np.negative(drawn, out=noise[len(drawn) :])
            points = self._clipped(self.sample(noise, random))
            if not -_FARTHEST < points.min() <= points.max() < _FARTHEST:
                raise DivergedError(
                    f"The search has run off to infinity, in generation {self.generation}. Check that the "
                    "fitness has a maximum, pass bounds=, or lower the rates."
                )
            self._asked = noise, points
        return self._asked[1].copy()

    def tell(self, points: ArrayLike, fitness: ArrayLike) -> None:
        """Give the fitness, higher being better, of each point of the last `ask`."""
        if self._asked is None:
            raise ThinnerError("There is no generation to tell of. Call ask before each tell.")
        noise, asked = self._asked
        if not np.array_equal(points, asked):
            raise ThinnerError("These are not the points of the last ask. Pass them unchanged and in order.")
        values = as_vector("fitness", fitness)
        if len(values) != self.population:
            raise ThinnerError(f"{self.population} points were asked for, but {len(values)} values told.")
        finite = np.isfinite(values)
        if finite.any():
            lowest, highest = values[finite].min(), values[finite].max()
            values[~finite] = lowest - (highest - lowest or max(abs(lowest), 1))
            if highest > self.best_value:
                self.best_x, self.best_value = asked[values.argmax()].copy(), float(highest)
            self.update(noise, asked, values)
            self.mean = self._clipped(self.mean)
        self.generation, self._asked = self.generation + 1, None

    def state_dict(self) -> dict[str, Any]:
        """Return the arrays and plain values from which the search resumes exactly."""
        names = ("settings", "generation", "best_x", "best_value", *self.learned)
        return deepcopy({name: getattr(self, name) for name in names})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume a search that had the same settings."""
        check_same_run("The state", state.get("settings", {}), self.settings)
        for name in self.state_dict():
            setattr(self, name, deepcopy(state[name]))
        self._asked = None

    def _clipped(self, points: Array) -> Array:
        return points.clip(*self.bounds) if self.bounds else points


def evolution_of(method: str | type[Evolution]) -> type[Evolution]:
    """Return the strategy class that has this id, or the class that is given."""
    if isinstance(method, type) and issubclass(method, Evolution):
        return method
    return lookup(str(method), "evolution").implementation


def as_vector(name: str, given: Any, length: int | None = None) -> Array:
    """Read an argument as a float64 vector. Given a `length`, a single number is repeated to fill it."""
    try:
        given = given.tolist() if isinstance(given, Tensor) else given
        vector = np.array(given, np.float64, ndmin=1)
        vector = np.broadcast_to(vector, length).copy() if length else vector
    except (TypeError, ValueError, RuntimeError):
        vector = np.empty(0)
    if vector.ndim != 1 or not len(vector):
        wanted = f"one number or {length}" if length else "a flat sequence of numbers"
        raise ThinnerError(f"{name} must be {wanted}; got {given!r:.80}.")
    return vector


def _box(bounds: Any, x0: Array) -> tuple[Array, Array]:
    # In two dimensions, a pair for each coordinate would pass for the two sides.
    by_coordinate = isinstance(bounds, list) and all(isinstance(item, tuple) for item in bounds)
    sides = bounds.tolist() if isinstance(bounds, np.ndarray | Tensor) else bounds
    if by_coordinate or not isinstance(sides, tuple | list) or len(sides) != 2:
        raise ThinnerError(
            f"bounds must be one pair (low, high), each a number or a vector; got {bounds!r:.80}. "
            "From a pair for each coordinate, make it with tuple(zip(*pairs))."
        )
    low, high = (
        as_vector("Each bound", end if side is None else side, len(x0))
        for side, end in zip(sides, (-inf, inf), strict=True)
    )
    if not ((low <= x0) & (x0 <= high)).all():
        raise ThinnerError("x0 must lie within bounds, which is a pair (low, high).")
    return low, high
