"""Checking a large allocation by measurement, since predicted damages stop adding up there.

Positions are measured whole, and weights are predicted to second order, which falls short for deep cuts. So
the prediction is first corrected by what the cut weights really did. Then any single way that might beat the
mix is built too.
"""

from collections.abc import Callable

from thinner.compression.finish import Candidate
from thinner.compression.shrinker import Shrinker
from thinner.core.distributed import broadcast
from thinner.core.errors import BudgetError
from thinner.quantization.study import Calibration

_LARGE = 0.05
"""An allocation is checked from this damage on, which costs a classifier about a point."""
_DOUBT = 1.5
"""A prediction is corrected if it is off by this factor, and a way is tried if it is so close to the best."""


def cross_checked(
    shrinker: Shrinker, make: Callable[[Shrinker], Candidate], data: Calibration
) -> tuple[Shrinker, Candidate]:
    """Return the refitted candidate with the least held-out damage, and the shrinker that made it."""
    best, first = shrinker, make(shrinker)
    found, tried = first, [first.config]
    if _measured(first) < _LARGE:
        return best, found
    unit = data.predictions * sum(2 if kind == "logits" else 1 for kind in shrinker.outputs.kinds.values())
    positions = shrinker.parts.of_positions(way for way, parts in shrinker.parts.found.items() if parts)
    predicted = first.config.damage_by(first.config.options.keys() - positions)
    correction = broadcast(unit * first.damage_of_weights / predicted) if predicted else 1.0

    def attempt(other: Shrinker, most: float) -> None:
        nonlocal best, found
        try:
            if other.floor > first.share or (config := other.choose(first.share)) in tried:
                return
            if config.total_damage >= most:
                return
            tried.append(config)
            candidate = make(other)
        except BudgetError:
            return
        if _measured(candidate) < _measured(found):
            best, found = other, candidate

    if positions and not 1 / _DOUBT < correction < _DOUBT:
        attempt(shrinker.varied(correction=correction), float("inf"))
    for way in [way for way, parts in shrinker.parts.found.items() if parts]:
        if found.config.options.keys() != {way}:
            hope = 1.0 if way in positions else min(correction / _DOUBT, 1.0)
            attempt(shrinker.varied(way=way, correction=hope), unit * _measured(found))
    return best, found


def _measured(candidate: Candidate) -> float:
    assert candidate.agreement
    return broadcast(candidate.agreement.softened)
