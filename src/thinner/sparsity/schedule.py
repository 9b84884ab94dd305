"""When masks change, and by how much."""

from collections.abc import Callable
from dataclasses import dataclass
from math import cos, pi
from typing import Literal, TypeAlias

Curve: TypeAlias = Literal["cubic", "cosine", "linear", "constant"]

_CURVES: dict[Curve, Callable[[float], float]] = {
    "cubic": lambda t: (1 - t) ** 3,
    "cosine": lambda t: (1 + cos(pi * t)) / 2,
    "linear": lambda t: 1 - t,
    "constant": lambda t: 1.0,
}


@dataclass(frozen=True)
class MaskSchedule:
    """Masks are updated at the step `start`, at intervals of `every`, and for the last time at `end`."""

    start: int
    end: int
    every: int
    curve: Curve

    def latest(self, step: int) -> int:
        """Return the step of the last update that is due by now, or -1."""
        if step >= self.end:
            return self.end
        return step - (step - self.start) % self.every if step >= self.start else -1

    def left(self, step: int) -> float:
        """Return a share that falls along the curve, from 1 at the start to 0 at the end."""
        if step >= self.end:
            return 0.0
        if step <= self.start:
            return 1.0
        return _CURVES[self.curve]((step - self.start) / (self.end - self.start))
