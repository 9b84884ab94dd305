"""The verb `maximize`, which runs an evolution strategy on a black-box function."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import inf, isclose, isfinite, nan
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from thinner.core import distributed
from thinner.core.digests import digest_of
from thinner.core.errors import ThinnerError, brief, check_count
from thinner.core.progress import track
from thinner.core.resume_file import ResumeFile, check_same_run, refuse_differences
from thinner.evolution.base import Array, DivergedError, Evolution, as_vector, evolution_of
from thinner.training.replicas import true_everywhere

log = logging.getLogger(__name__)

_MOST_FOR_CMA = 100
"""Past so many dimensions, a full covariance takes too long to learn and to decompose."""
_PATIENCE = 100
"""The search stops if so many first trials all fail."""
_REPEATED = 6
"""A function whose digest has changed is tried again on the best saved trial, and on so many others."""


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


class Trials:
    """The fitness of each point so far, NaN where it failed.

    A search follows from its settings and these values, so they are all that a checkpoint holds: a line of
    JSON with the settings and the function's digest, and then one for each trial.
    """

    def __init__(
        self, f: Callable[[Array], Any], search: Evolution, vectorized: bool, file: Path | None
    ) -> None:
        self.f, self.vectorized, self.file = f, vectorized, file
        self.values: list[float] = []
        self.best_x, self.best_value = search.mean, -inf
        self.cause: str | None = None
        """Why the first failure failed."""
        self._error: Exception | None = None
        self._saved, changed = _resume(file, search, f) if file else ([], False)
        self._repeated = _spread_over(self._saved) if changed else set()

    def run(self, points: Array) -> Array:
        """Return the fitness of the next points, from the checkpoint as far as it goes and then from `f`."""
        start = len(self.values)
        for value in self._saved[start : start + len(points)]:
            point = points[len(self.values) - start]
            if len(self.values) in self._repeated:
                distributed.on_main(partial(self._check_repeats, point, value))
            self._note(point, value)
        processes = distributed.world()[1]
        chunk = processes if self.file and not self.vectorized else len(points)
        for first in range(len(self.values) - start, len(points), chunk):
            some = points[first : first + chunk]
            pieces = np.array_split(some, min(processes, len(some)) if self.vectorized else len(some))
            outcomes = [outcome for part in distributed.spread(self._attempt, pieces) for outcome in part]
            if self.file and distributed.is_main():
                _append(self.file, outcomes)
            for point, outcome in zip(some, outcomes, strict=True):
                self._note(point, outcome)
        if len(self.values) >= _PATIENCE:
            self.check_any_passed()
        return np.array(self.values[start:])

    def check_any_passed(self) -> None:
        """Stop if every trial so far has failed."""
        if self.best_value == -inf:
            given = "each row of a NumPy array" if self.vectorized else "one NumPy point"
            raise ThinnerError(
                f"All {len(self.values)} trials failed, the first with {self.cause}. "
                f"The function must return a finite number for {given}."
            ) from self._error

    def _check_repeats(self, point: Array, saved: float | str) -> None:
        """Refuse a function that no longer gives a value that the checkpoint holds."""
        (again,) = self._attempt(point[None])
        failed = [isinstance(outcome, str) for outcome in (saved, again)]
        if not (all(failed) if any(failed) else isclose(float(saved), float(again), rel_tol=1e-9)):
            refuse_differences(str(self.file), ["f"], f" A point that gave {saved} now gives {again}.")

    def _attempt(self, points: Array) -> list[float | str]:
        """Return each point's fitness, or the cause of its failure."""
        try:
            given = self.f(points.copy()) if self.vectorized else [self.f(points[0].copy())]
            values = list(map(_number, given))
            if len(values) != len(points):
                raise ValueError(f"{len(values)} values for {len(points)} points")
        except Exception as error:
            self._error = self._error or error
            if len(points) > 1:  # one bad point must not take the others with it
                return [outcome for point in points for outcome in self._attempt(point[None])]
            return [brief(error)]
        return [value if isfinite(value) else f"a fitness of {value}" for value in values]

    def _note(self, point: Array, outcome: float | str) -> None:
        if isinstance(outcome, str):
            self.cause, outcome = self.cause or outcome, nan
        elif outcome > self.best_value:
            self.best_x, self.best_value = point.copy(), outcome
        self.values.append(outcome)


def _spread_over(saved: list[float | str]) -> set[int]:
    """Pick the numbers of the best trial and of some others, evenly from the first to the last."""
    best = np.argmax([-inf if isinstance(outcome, str) else outcome for outcome in saved])
    return {int(best), *np.linspace(0, len(saved) - 1, _REPEATED, dtype=int).tolist()}


def _number(value: Any) -> float:
    return float(value.item() if isinstance(value, np.ndarray) else value)


def _resume(path: Path, search: Evolution, f: Callable[[Array], Any]) -> tuple[list[float | str], bool]:
    """Open or start a checkpoint. Return its trials, and whether the function's digest has changed since."""
    file = ResumeFile(path, "the checkpoint of a search")
    current: dict[str, Any] = {"search": search.settings, "f": digest_of(f)}
    header, outcomes = file.read(_parse) or (current, [])
    check_same_run(path, header["search"], search.settings)
    if all(isinstance(outcome, str) for outcome in outcomes):  # the function may have been mended since
        header, outcomes = current, []
    content = _as_lines([header, *outcomes]).encode()  # without any half-written last line
    distributed.on_main(partial(file.write, content))
    return outcomes, distributed.broadcast(header["f"] != current["f"])


def _parse(path: Path) -> tuple[dict[str, Any], list[float | str]]:
    header, *outcomes = map(json.loads, path.read_bytes().rpartition(b"\n")[0].splitlines())
    header = {"search": dict(header["search"]), "f": header.get("f")}
    return header, [outcome if isinstance(outcome, str) else float(outcome) for outcome in outcomes]


def _as_lines(values: list[Any]) -> str:
    return "".join(f"{json.dumps(value)}\n" for value in values)


def _append(file: Path, outcomes: list[float | str]) -> None:
    try:
        with file.open("a", encoding="utf-8") as stream:
            stream.write(_as_lines(outcomes))
    except OSError as error:
        raise ThinnerError(
            f"Cannot write {file} ({brief(error)}). Free some space, and repeat the call to resume."
        ) from error
