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
from thinner.core.pareto import unbeaten
from thinner.report.findings import Findings
from thinner.report.wording import likeness

_STEPS = 5
_MARGIN = 0.06
_FAR = 5
"""A loss of more than so many times the limit is drawn there."""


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
    plain: bool = False
    chosen: bool = False
    below: bool = False
    """Whether it lies far under the others, and is drawn at the edge so as not to squash them."""


class Chart:
    """A dot for the original and for each point: by its loss, or the metric, or else by agreement."""

    def __init__(self, report: Findings) -> None:
        scores = _scores(report)
        self.name, self.limit = scores[0].name, -report.choice.limit if report.choice else None
        floor = -math.inf if self.limit is None else _FAR * self.limit
        chosen = report.choice.index if report.choice else -1
        dots = [Dot(0, Speedup(median=1, low=1, high=1), scores[0].value, scores[0].standard_error or 0)]
        for index, (point, score) in enumerate(zip(report.curve, scores[1:], strict=True)):
            place = max(score.value, floor), score.standard_error or 0
            dots.append(
                Dot(index + 1, point.speedup, *place, point.plain, index == chosen, score.value < floor)
            )
        finite = [dot for dot in dots if math.isfinite(dot.value + dot.error + dot.speedup.high)]
        self.dots = sorted(finite, key=lambda dot: dot.speedup.median)
        ours = [dot for place, dot in enumerate(self.dots) if not dot.plain and (dot.number or not place)]
        if report.choice:  # its search also tries models that others beat
            ours = unbeaten(ours, lambda dot: (-dot.speedup.median, -dot.value))
        self.trend = list(pairwise(ours))
        """The pairs of dots that a line joins. The original is on that line only if it is the slowest."""
        self.x = Axis.around([end for dot in finite for end in (dot.speedup.low, dot.speedup.high)] or [1])
        ends = [dot.value + sign * dot.error for dot in finite for sign in (-1, 1)]
        self.y = Axis.around(ends + ([] if self.limit is None else [self.limit]) or [0])


def _scores(report: Findings) -> list[Score]:
    """Return the original's score, and then each budget's."""
    if report.choice:
        losses = [0.0, *(point.lost or 0.0 for point in report.curve)]
        return [Score(name="change in quality, in points", value=0 - lost) for lost in losses]
    scores = [point.metric for point in report.curve if point.metric]
    if report.metric and len(scores) == len(report.curve):
        return [report.metric.before, *scores]
    alike = [likeness(point.agreement) for point in report.curve]
    values = [alike[0].perfect, *(found.value for found in alike)]
    return [Score(name=alike[0].name, value=value) for value in values]
