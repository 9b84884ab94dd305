"""Checking a large allocation by measurement, since predicted damages stop adding up there.

Positions are measured whole, and weights are predicted to second order, which falls short for deep cuts. So
the prediction is first corrected by what the cut weights really did, which may call for other positions. Then
any single way that might beat the mix is built too.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from thinner.compression.finish import Candidate
from thinner.compression.shrinker import Shrinker
from thinner.core.distributed import broadcast
from thinner.core.errors import BudgetError
from thinner.quantization.study import Calibration
from thinner.transforms.config import CompressionConfig

_LARGE = 0.05
"""An allocation is checked from this damage on, which costs a classifier about a point."""
_OFF = 1.2
"""A prediction that is off by this factor is corrected."""
_DOUBT = 1.5
"""If it fell short by this factor, any one way may be to blame, and each of them gets a milder correction."""
_MOST_CORRECTION = 20.0
"""A larger factor comes from weights that were hardly cut, and says nothing of deeper cuts."""


class Checked(NamedTuple):
    """The refitted candidate with the least held-out damage, and the shrinker that made it."""

    shrinker: Shrinker
    candidate: Candidate
    correction: float
    """The factor by which the damage of the cut weights was really larger than their plain prediction."""


def cross_checked(shrinker: Shrinker, make: Callable[[Shrinker], Candidate], data: Calibration) -> Checked:
    """Make a candidate and, if its damage is large, any others that might do less."""
    best = shrinker
    found = first = make(shrinker)
    if _measured(first) < _LARGE:
        return Checked(best, found, shrinker.correction)
    unit = data.predictions * sum(2 if kind == "logits" else 1 for kind in shrinker.outputs.kinds.values())
    positions = shrinker.parts.of_positions(way for way, parts in shrinker.parts.found.items() if parts)
    predicted = first.config.damage_by(first.config.options.keys() - positions)
    error = broadcast(unit * first.damage_of_weights / predicted) if predicted else 1.0
    if shrinker.correction > _DOUBT:  # a deeper cut gave that, and a mild one cannot take it back
        error = max(error, 1.0)
    correction = error * shrinker.correction

    def attempt(other: Shrinker, is_promising: Callable[[CompressionConfig], bool]) -> None:
        nonlocal best, found
        with suppress(BudgetError):
            if other.floor <= first.share and is_promising(other.choose(first.share)):
                candidate = make(other)
                if _measured(candidate) < _measured(found):
                    best, found = other, candidate

    def has_other_positions(config: CompressionConfig) -> bool:
        return any(config[way] != first.config[way] for way in positions)

    def might_win(config: CompressionConfig) -> bool:
        return config.total_damage < unit * _measured(found)

    if positions and not 1 / _OFF < error < _OFF:
        attempt(shrinker.varied(correction=correction), has_other_positions)
    expected = first.config.damage_by(positions) + error * predicted
    has_held = correction < _DOUBT and unit * _measured(first) < _DOUBT * expected
    hope = correction if has_held else min(correction / _DOUBT, correction**0.5)
    for way in [way for way, parts in shrinker.parts.found.items() if parts]:
        if {each for each in found.config.options if found.config[each]} != {way}:
            attempt(shrinker.varied(way=way, correction=hope), might_win)
    return Checked(best, found, min(correction, _MOST_CORRECTION))


def _measured(candidate: Candidate) -> float:
    assert candidate.agreement
    return broadcast(candidate.agreement.softened)
