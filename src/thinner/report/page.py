"""What the pages of reports are made with: Jinja templates, and the chart of quality against speed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple, Self

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from thinner.backends.measure import Speedup
from thinner.calibration.metrics import Score
from thinner.report.findings import Findings
from thinner.report.wording import likeness

_STEPS = 5
_MARGIN = 0.06


@cache
def templates_of(package: str) -> Environment:
    """Return a package's templates. They may use the shared ones, and replace "report.html", the body."""
    loader = ChoiceLoader([PackageLoader(package), PackageLoader("thinner.report")])
    templates = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters["percent"] = "{:.1%}".format
    return templates


@dataclass(frozen=True)
class Axis:
    """A range of values, laid along one side."""

    low: float
    high: float

    @classmethod
    def around(cls, values: Sequence[float]) -> Self:
        """Make an axis that reaches a little beyond the least and the greatest of the values."""
        low, high = min(values), max(values)
        margin = _MARGIN * max(high - low, 1e-3 * abs(high)) or 1
        return cls(low - margin, high + margin)

    def place(self, value: float) -> float:
        """Return how far along the side a value lies, in percent."""
        return 100 * (value - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        """Return a few round values within the range."""
        least = (self.high - self.low) / _STEPS
        unit = 10 ** math.floor(math.log10(least))
        step = next((unit * n for n in (1, 2, 5) if unit * n >= least), unit * 10)
        return [n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


class Dot(NamedTuple):
    """One model. The original has number 0, and the budgets count from 1."""

    number: int
    speedup: Speedup
    value: float
    error: float


class Chart:
    """A dot for the original and for each budget, by the metric if all have one, else by agreement."""

    def __init__(self, report: Findings) -> None:
        scores = _scores(report)
        speedups = [Speedup(median=1, low=1, high=1), *(point.speedup for point in report.curve)]
        dots = [
            Dot(number, speedup, score.value, score.standard_error or 0)
            for number, (speedup, score) in enumerate(zip(speedups, scores, strict=True))
        ]
        finite = [dot for dot in dots if math.isfinite(dot.value + dot.error + dot.speedup.high)]
        self.name = scores[0].name
        self.dots = sorted(finite, key=lambda dot: dot.speedup.median)
        self.trend = list(pairwise(dot for place, dot in enumerate(self.dots) if dot.number or not place))
        """The pairs of dots that a line joins. The original is on that line only if it is the slowest."""
        self.x = Axis.around([end for dot in finite for end in (dot.speedup.low, dot.speedup.high)] or [1])
        self.y = Axis.around([dot.value + sign * dot.error for dot in finite for sign in (-1, 1)] or [0])


def _scores(report: Findings) -> list[Score]:
    """Return the original's score, and then each budget's."""
    scores = [point.metric for point in report.curve if point.metric]
    if report.metric and len(scores) == len(report.curve):
        return [report.metric.before, *scores]
    alike = [likeness(point.agreement) for point in report.curve]
    values = [alike[0].perfect, *(found.value for found in alike)]
    return [Score(name=alike[0].name, value=value) for value in values]
