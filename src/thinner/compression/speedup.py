"""Finding the least change that gives a speed-up. The latency table proposes, and the clock decides."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import floor

import numpy as np

from thinner.backends.harness import LatencyHarness
from thinner.compression.space import SearchSpace
from thinner.core.errors import BudgetError
from thinner.report import NOTICEABLE, SHORTFALL
from thinner.transforms.config import SlicedModel

_AIM, _ENOUGH = 0.01, 0.04
"""A search aims so far above the request, and takes up to the second figure. Both shrink for a request
under 2, where a hundredth more of speed is a larger part of the gain, and of the damage."""
_TRIES, _MOST_TRIES = 4, 9
"""A search settles for any model that is fast enough after so many tries, and gives up after the most."""
_DOUBT = 1.5
"""If the table puts the request within this factor of the fastest model, that one is timed first."""


@dataclass
class SpeedupSearch:
    """Learns which speed-up each share of the table's cost really gives, by timing models of those sizes."""

    harness: LatencyHarness
    floor: float
    """The least share that can be reached."""
    timed: dict[float, float] = field(default_factory=dict)
    """The speed-up that was measured at each share."""

    def __post_init__(self) -> None:
        original, uncut = self.harness.baseline_seconds
        anchors = self.harness.remote_table.anchors if self.harness.remote_table else [(1.0, uncut)]
        self.timed |= {share: original / seconds for share, seconds in anchors}

    def rescale(self, uncut: float) -> None:
        """Go on with a model that is rounded otherwise, and has this speed-up with nothing cut."""
        factor = uncut / self.uncut
        self.timed = {share: factor * speedup for share, speedup in self.timed.items()}

    def restart(self) -> None:
        """Go on with a corrected cost, by which the models that were timed have other shares."""
        self.timed = {1.0: self.uncut}

    @property
    def uncut(self) -> float:
        """The speed-up with nothing cut."""
        return self.timed[max(self.timed)]

    def share_for(self, speedup: float) -> float:
        """Return the share that should give a speed-up. Beyond what was timed, time goes on along a line."""
        shares, times = self._curve()
        return float(np.clip(np.interp(1 / speedup, times, shares), self.floor, 1.0))

    def predicted(self, share: float) -> float:
        """Return the speed-up that a share should give."""
        return 1 / max(float(np.interp(share, *self._curve())), 1e-9)

    def check_reach(self, request: float, space: SearchSpace, shims: bool) -> None:
        """Refuse a speed-up that not even the cheapest config gives."""
        if self.predicted(self.floor) < request * _DOUBT:
            self._time(space.parts.slice(space.least, shims=shims), space)
            if max(self.timed.values()) < request:
                raise self._out_of_reach(request, max(self.timed.values()))

    def search(
        self, request: float, slice_to: Callable[[float], SlicedModel], space: SearchSpace
    ) -> SlicedModel:
        """Return the model that keeps the largest share, of those that were timed to be fast enough."""
        tried: dict[float, tuple[SlicedModel, float]] = {}
        aim, enough = (request * (1 + margin * min(1, request - 1)) for margin in (_AIM, _ENOUGH))
        least = max(self.floor, space.floor())
        share = max(least, self.share_for(aim))
        for attempt in range(1, _MOST_TRIES + 1):
            sliced = slice_to(share)
            kept = space.share(sliced.config)
            if kept not in tried:
                tried[kept] = sliced, self._time(sliced, space)
            speedup = tried[kept][1]
            passed = [kept for kept, (_, found) in tried.items() if found >= request]
            if passed and (request <= speedup <= enough or attempt >= _TRIES or share == 1):
                break
            if not passed and share <= least:
                break
            guess = self.share_for(aim)
            # Steps are coarse and timings noisy, so a guess is held to the side that the last one missed on.
            if speedup < request:
                share = max(least, min(guess, kept * (1 - 0.005 * attempt**2)))
            else:
                share = min(1.0, max(guess, share * 1.005))
        if not passed:
            raise self._out_of_reach(request, max(found for _, found in tried.values()))
        return tried[max(passed)][0]

    def _time(self, sliced: SlicedModel, space: SearchSpace) -> float:
        """Time a model's mock, and time it again if it seems slower than a larger one."""
        share = space.share(sliced.config)
        if self.harness.remote_table:
            return self.predicted(share)
        larger = max((speedup for other, speedup in self.timed.items() if other > share), default=0.0)
        self.timed[share] = self.harness.speedup_of(space.parts.mock(sliced), SHORTFALL * larger)
        return self.timed[share]

    def _curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Return shares and their times, as parts of the original's. Time never falls as the share grows."""
        shares = sorted(self.timed)
        times = np.maximum.accumulate([1 / self.timed[share] for share in shares])
        far_apart = shares[0] < 0.9 * shares[-1]
        slope = (times[-1] - times[0]) / (shares[-1] - shares[0]) if far_apart else times[-1]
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
        return BudgetError(
            f"speedup={request:g} cannot be met in {backend.name} on an input of {shapes}: the fastest model "
            f"within reach {most}. {others} may allow more."
        )
