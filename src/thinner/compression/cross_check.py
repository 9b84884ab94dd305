"""Checking a large allocation by measurement, since predicted damages stop adding up there.

Positions are measured whole. Weights are predicted to second order, which falls shorter the deeper they are
cut. So each model that is built tells what its cut weights really did, which may call for other positions.
Then any single way that might beat the mix is built too.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from thinner.compression.finish import Candidate
from thinner.compression.shrinker import Shrinker
from thinner.core.distributed import broadcast
from thinner.core.errors import BudgetError
from thinner.quantization.study import Calibration
from thinner.transforms.config import CompressionConfig

_LARGE = 0.02
"""An allocation is checked from this damage on, which costs a classifier about half a point."""
_CORRECTIONS = (1.0, 0.5, 2.0, 4.0, 8.0, 16.0, 64.0)
"""The factors on the weights' predicted damage, each of which gives a mix of weights and positions."""
_MORE_MIXES = 2
_WORTH_BUILDING = 0.9
"""Another model is built if it should do at most this share of the damage of the best so far."""
_TELLING = 0.05
"""Weights that did under this share of a model's damage were hardly cut, and say nothing of deeper cuts."""
_BLAME = 3.0
"""One way of cutting weights may be misjudged so many times as much as another."""


class Checked(NamedTuple):
    """A refitted candidate, and the shrinker that made it."""

    shrinker: Shrinker
    candidate: Candidate


@dataclass
class CrossCheck:
    """Makes candidates for one budget after another, and learns from each how far the predictions hold."""

    shrinker: Shrinker
    data: Calibration
    factors: dict[float, float] = field(default_factory=lambda: {0.0: 1.0})
    """For each predicted damage of cut weights that was built, how many times as large the real one was."""

    def best(self, make: Callable[[Shrinker], Candidate], share: float) -> Checked:
        """Make a candidate near a share of the cost and, if its damage is large, any that may do less."""
        made = [self._make(make, self._best_mix(share)[0] if len(self.factors) > 1 else self.shrinker)]
        if _measured(made[0]) < _LARGE:
            return made[0]
        share = made[0].candidate.share

        def attempt(shrinker: Shrinker, expected: float) -> None:
            if expected < _WORTH_BUILDING * self.unit * min(map(_measured, made)):
                with suppress(BudgetError):
                    made.append(self._make(make, shrinker))

        for _ in range(_MORE_MIXES if self._positions else 0):
            shrinker, config = self._best_mix(share)
            if all(self._differ_in_positions(config, each.candidate.config) for each in made):
                attempt(shrinker, self._expected(shrinker, config))
        for way, shrinker, config in self._single_ways(share):
            if all(_ways_of(each.candidate.config) != {way} for each in made):
                attempt(shrinker, self._expected(shrinker, config, _excuse(way, made[0].candidate.config)))
        return min(made, key=_measured)

    @cached_property
    def _positions(self) -> set[str]:
        parts = self.shrinker.parts
        return parts.of_positions(way for way in parts.found if parts[way])

    @cached_property
    def unit(self) -> float:
        """The allocator's damage for each unit of a measured one."""
        kinds = self.shrinker.outputs.kinds.values()
        return self.data.predictions * sum(2 if kind == "logits" else 1 for kind in kinds)

    def _make(self, make: Callable[[Shrinker], Candidate], shrinker: Shrinker) -> Checked:
        made = Checked(shrinker, candidate := make(shrinker))
        real, predicted = broadcast(candidate.damage_of_weights), self._of_weights(shrinker, candidate.config)
        if predicted and real > _TELLING * _measured(made):
            self.factors[predicted] = self.unit * real / predicted
        return made

    def _best_mix(self, share: float) -> tuple[Shrinker, CompressionConfig]:
        shrinkers = (self.shrinker.varied(correction=factor) for factor in _CORRECTIONS)
        mixes = [(shrinker, shrinker.choose(max(share, shrinker.floor))) for shrinker in shrinkers]
        return min(mixes, key=lambda mix: self._expected(*mix))

    def _single_ways(self, share: float) -> Iterator[tuple[str, Shrinker, CompressionConfig]]:
        for way, parts in self.shrinker.parts.found.items():
            if parts and (shrinker := self.shrinker.varied(way=way)).floor <= share:
                with suppress(BudgetError):
                    yield way, shrinker, shrinker.choose(share)

    def _differ_in_positions(self, one: CompressionConfig, other: CompressionConfig) -> bool:
        return any(one[way] != other[way] for way in self._positions)

    def _of_weights(self, shrinker: Shrinker, config: CompressionConfig) -> float:
        """Return the damage that is predicted for a config's weights, without any correction."""
        return config.damage_by(config.options.keys() - self._positions) / shrinker.correction

    def _expected(self, shrinker: Shrinker, config: CompressionConfig, excuse: float = 1.0) -> float:
        """Return a config's damage by what is known so far. An `excuse` divides the weights' excess."""
        predicted, depths = self._of_weights(shrinker, config), sorted(self.factors)
        factor = float(np.interp(predicted, depths, [self.factors[depth] for depth in depths]))
        least = min(factor, 1.0) if len(depths) > 1 else min(_CORRECTIONS)
        return config.damage_by(self._positions) + predicted * max(factor / excuse, least)


def _excuse(way: str, mix: CompressionConfig) -> float:
    """Return how many times less than a mix one way may be misjudged, if the others take the blame."""
    own = mix.damage_by([way]) / (mix.total_damage or 1)
    return own + _BLAME * (1 - own)


def _ways_of(config: CompressionConfig) -> set[str]:
    return {way for way, parts in config.options.items() if parts}


def _measured(checked: Checked) -> float:
    assert checked.candidate.agreement
    return broadcast(checked.candidate.agreement.softened)
