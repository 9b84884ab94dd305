"""Timing designs against the 16-bit file, and finding the one that is as fast as was asked for."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from thinner.compression.language.design import Cuts, Design
from thinner.compression.language.planner import Planner, Space
from thinner.core.errors import BudgetError
from thinner.core.memory import free_memory
from thinner.core.timing import Times, ratio_of, time_in_turn

_TRIES, _CLOSE = 6, 1.02
_APART = 1.1
"""The factor by which a speed-up may be off if the two models were not timed in turn."""


@dataclass
class DecodingTimer:
    """Times one token of a packed model, in turn with one of the 16-bit original.

    A large original is timed alone at the start, so that it is never in memory beside a result.
    """

    space: Space

    def __post_init__(self) -> None:
        self.backend, self.is_apart = self.space.backend, self.space.decoder.is_large
        self.why_untimed = self.backend.why_untimed()
        """Why nothing can be timed, or "" if it can."""
        if 1.5 * self.space.total("bytes", self.space.plain()) > free_memory(torch.device("cpu")):
            self.why_untimed = "The 16-bit file, which speed is measured against, does not fit in memory."
        self._most, self._contention = 1.0, self.backend.contention

    @property
    def doubt(self) -> float:
        """The factor by which a speed-up may be off, beyond its own scatter."""
        return self._contention.doubt * (_APART if self.is_apart else 1)

    def notes(self) -> Iterator[str]:
        """Yield what the report should say of the timing."""
        yield from self._contention.notes()
        if self.is_apart:
            yield "To save memory the two files were timed apart, and the speed's interval is wider for that."

    def start(self) -> None:
        """Time a large original, while little else is in memory."""
        if self.is_apart and not self.why_untimed:
            _ = self._original_alone

    def times(self, model: Any, *, mock: bool = False) -> Times:
        """Return the original's seconds and the model's."""
        if self.is_apart:
            before, after = self._original_alone, self._alone(model, mock)
            return np.array([np.resize(before, len(after)), after])
        decoding = self.backend.decoding
        with decoding(self.plain_model, mock=True) as original, decoding(model, mock=mock) as packed:
            timing = partial(time_in_turn, [original, packed], precise=True)
            times, self._contention = self._contention.watch(timing, self.backend.threads)
        return times

    def check_reach(self, request: float, cuts: Cuts) -> None:
        """Refuse a speed that not even the smallest design has."""
        if reason := self.why_untimed:
            raise BudgetError(f"speedup cannot be met without timing. {reason} Or pass max_bytes.")
        self._most = self._speedup(self.space.cheapest("time", self.space.most_cuts(cuts)))
        if self._most < request:
            raise BudgetError(
                f"speedup={request:g} cannot be met: the smallest model within reach decodes at "
                f"{self._most:.2f}x the speed of the 16-bit file. Ask for less, or add 'vocabulary' to using."
            )

    def time_for(self, request: float, planner: Planner, cuts: Cuts) -> float:
        """Return the most time, in the planner's units, whose plan is fast enough. Check the reach first."""
        space = self.space
        slow = space.total("time", space.plain()), 1.0
        fast = space.least("time", space.most_cuts(cuts)), 1 / self._most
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

    def _alone(self, model: Any, mock: bool) -> Times:
        self.space.decoder.release()
        with self.backend.decoding(model, mock=mock) as stopwatch:
            return time_in_turn([stopwatch])[0]

    @cached_property
    def _original_alone(self) -> Times:
        return self._alone(self.plain_model, mock=True)

    @cached_property
    def plain_model(self) -> Any:
        """The structure of the 16-bit original. Its weights are never set, and take no memory."""
        return self.space.plain().build(self.space.decoder)
