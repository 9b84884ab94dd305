"""Finding the least change that gives a speed-up. The table proposes, and the clock decides."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from math import floor
from typing import Any, Protocol, TypeVar

import numpy as np
from torch import nn

from thinner.backends.harness import LatencyHarness
from thinner.compression.sliced import SlicedModel
from thinner.compression.space import SearchSpace
from thinner.core.errors import BudgetError
from thinner.report import NOTICEABLE

_AIM, _ENOUGH = 0.01, 0.04
"""A search aims so far above the request, and takes up to the second figure. Both shrink for a request
under 2, where a hundredth more of speed is a larger part of the gain, and of the damage."""
_TRIES, _MOST_TRIES = 4, 9
"""It settles for any model that is fast enough after so many, and gives up on finding one after the rest."""
_DOUBT = 1.5
"""If the table puts the request within this factor of the fastest design, that one is timed first."""


class Timeable(Protocol):
    """A design, and a model that is as fast as its result will be."""

    @property
    def design(self) -> Any: ...

    def mock(self) -> nn.Module: ...


class Priced(Protocol):
    """The designs to choose from."""

    def share(self, design: Any) -> float: ...


T = TypeVar("T", bound=Timeable)


@dataclass
class SpeedupSearch:
    """What has been timed so far: the speed-up that each share of the table's cost really gave."""

    harness: LatencyHarness
    floor: float
    seen: dict[float, float] = field(default_factory=dict)
    floats: tuple[str, ...] = field(default=(), init=False)
    """The modules that those quantized models left in float."""
    whole: float = field(default=1.0, init=False)
    """The share of the uncut model, which those modules raise."""

    def __post_init__(self) -> None:
        original, uncut = self.harness.baseline_seconds
        anchors = self.harness.remote_table.anchors if self.harness.remote_table else [(1.0, uncut)]
        self.seen |= {share: original / seconds for share, seconds in anchors}

    def leave_in_float(self, floats: Collection[str], uncut: Timeable, space: Priced) -> None:
        """Start again if other layers are now in float, since that changes what every design costs."""
        if tuple(floats) != self.floats and not self.harness.remote_table:
            self.floats, self.seen, self.whole = tuple(floats), {}, space.share(uncut.design)
            self.time(uncut, space)

    def share_for(self, speedup: float) -> float:
        """The share that should give a speed-up. Beyond what was timed, time goes on along a line."""
        shares, times = self._curve()
        return float(np.clip(np.interp(1 / speedup, times, shares), self.floor, self.whole))

    def predicted(self, share: float) -> float:
        """The speed-up that a share should give."""
        return 1 / max(float(np.interp(share, *self._curve())), 1e-9)

    def check_reach(self, request: float, space: SearchSpace, shims: bool) -> None:
        """Refuse a speed-up that not even the cheapest design gives."""
        if self.predicted(self.floor) < request * _DOUBT:
            self.time(SlicedModel.of(space.menu.graph, space.least, shims=shims), space)
            self.refuse_beyond(request)

    def refuse_beyond(self, request: float) -> None:
        """Refuse a speed-up that nothing has given so far."""
        if max(self.seen.values()) < request:
            raise self._out_of_reach(request, max(self.seen.values()))

    def search(self, request: float, outline_for: Callable[[float], T], space: Priced) -> T:
        """The outline with the largest share that was timed to be fast enough."""
        tried: dict[float, tuple[T, float]] = {}
        aim, enough = (request * (1 + margin * min(1, request - 1)) for margin in (_AIM, _ENOUGH))
        share = self.share_for(aim)
        for attempt in range(1, _MOST_TRIES + 1):
            outline = outline_for(share)
            kept = space.share(outline.design)
            if kept not in tried:
                tried[kept] = outline, self.time(outline, space)
            speedup = tried[kept][1]
            passed = [kept for kept, (_, found) in tried.items() if found >= request]
            if passed and (request <= speedup <= enough or attempt >= _TRIES or share == self.whole):
                break
            if not passed and share <= self.floor:
                break
            guess = self.share_for(aim)
            # Steps are coarse and timings noisy, so a guess is held to the side that the last one missed on.
            if speedup < request:
                share = max(self.floor, min(guess, kept * (1 - 0.005 * attempt**2)))
            else:
                share = min(self.whole, max(guess, share * 1.005))
        if not passed:
            raise self._out_of_reach(request, max(found for _, found in tried.values()))
        return tried[max(passed)][0]

    def time(self, outline: Timeable, space: Priced) -> float:
        """The speed-up of a design, which is remembered."""
        share = space.share(outline.design)
        if self.harness.remote_table:
            return self.predicted(share)
        self.seen[share] = self.harness.speedup_of(outline.mock())
        return self.seen[share]

    def _curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Shares and their times, as parts of the original's. Time never falls as the share grows."""
        shares = sorted(self.seen)
        times = np.maximum.accumulate([1 / self.seen[share] for share in shares])
        slope = (
            (times[-1] - times[0]) / (shares[-1] - shares[0]) if shares[0] < 0.9 * shares[-1] else times[-1]
        )
        start = max(times[0] - slope * shares[0], 0.0)
        return np.array([0, *shares]), np.array([start, *times]) + 1e-9 * np.arange(len(shares) + 1)

    def _out_of_reach(self, request: float, fastest: float) -> BudgetError:
        best, backend = floor(fastest * 100) / 100, self.harness.backend
        shapes = self.harness.example.shapes
        most = f"gives {best:g}x. Ask for well under that" if best > NOTICEABLE else "is no faster"
        others = (
            "A larger example or another runtime"
            if self.harness.precision
            else "A larger example, another runtime or int8"
        )
        spared = f", with {', '.join(self.floats)} in float," if self.floats else ""
        return BudgetError(
            f"speedup={request:g} cannot be met in {backend.name} on an input of {shapes}: the fastest model "
            f"within reach{spared} {most}. {others} may allow more."
        )
