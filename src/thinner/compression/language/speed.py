"""Timing designs against the 16-bit file, and finding the one that is as fast as was asked for."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from thinner.compression.language.design import Cuts, Design
from thinner.compression.language.planner import Planner, Space
from thinner.core.errors import BudgetError
from thinner.core.memory import free_memory
from thinner.core.timing import Stopwatch, Times, ratio_of, time_in_turn

_TRIES, _CLOSE = 6, 1.02


@dataclass(frozen=True)
class DecodingTimer:
    """Times one token of a packed model, in turn with one of the 16-bit original."""

    space: Space

    def why_untimed(self) -> str:
        """Return why nothing can be timed, or "" if it can."""
        if 1.5 * self.space.total("bytes", self.space.plain()) > free_memory(torch.device("cpu")):
            return "The 16-bit file, which speed is measured against, does not fit in memory."
        return self.space.backend.why_untimed()

    def times(self, model: Any, *, mock: bool = False) -> Times:
        """Return the original's seconds and the model's."""
        with self._original() as before, self.space.backend.decoding(model, mock=mock) as after:
            return time_in_turn([before, after], precise=not mock)

    def check_reach(self, request: float, cuts: Cuts) -> None:
        """Refuse a speed that not even the smallest design has."""
        if reason := self.why_untimed():
            raise BudgetError(f"speedup cannot be met without timing. {reason} Or pass max_bytes.")
        if (most := self._speedup(self.space.cheapest("time", self.space.most_cuts(cuts)))) < request:
            raise BudgetError(
                f"speedup={request:g} cannot be met: the smallest model within reach decodes at "
                f"{most:.2f}x the speed of the 16-bit file. Ask for less, or add 'vocabulary' to using."
            )

    def time_for(self, request: float, planner: Planner, cuts: Cuts) -> float:
        """Return the most time, in the planner's units, whose plan measures fast enough."""
        space = self.space
        floor = space.cheapest("time", space.most_cuts(cuts))
        slow, fast = (
            (space.total("time", space.plain()), 1.0),
            (space.total("time", floor), 1 / self._speedup(floor)),
        )
        for _ in range(_TRIES):
            share = min(max((1 / request / _CLOSE**0.5 - fast[1]) / (slow[1] - fast[1]), 0), 1)
            plan = planner.best("time", budget := fast[0] + share * (slow[0] - fast[0]), cuts)
            if (speedup := self._speedup(plan.design)) < request:
                slow = budget, 1 / speedup
                continue
            fast = budget, 1 / speedup
            if speedup < _CLOSE * request:
                break
        return fast[0]

    def _speedup(self, design: Design) -> float:
        return ratio_of(*self.times(design.build(self.space.decoder), mock=True))[1]

    def _original(self) -> AbstractContextManager[Stopwatch]:
        return self.space.backend.decoding(self.plain_model, mock=True)

    @cached_property
    def plain_model(self) -> Any:
        """The structure of the 16-bit original. Its weights are never set, and take no memory."""
        return self.space.plain().build(self.space.decoder)
