"""What an adaptive model costs at each setting, and the setting that meets a budget."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from torch import nn

from thinner.backends.pytorch import Eager
from thinner.calibration.metrics import Evaluator, Score
from thinner.compression.budget import Budget
from thinner.core.batches import Batch
from thinner.core.distributed import broadcast, is_main
from thinner.core.errors import BudgetError
from thinner.core.state import clone, copy_on
from thinner.core.timing import Times
from thinner.core.weights import device_of
from thinner.dynamic.threshold import find_setting, with_setting
from thinner.graph.cost.counts import count_macs
from thinner.nn.routers import router_of

_PASSES, _SECONDS = 3, 2.0
"""No further pass over the inputs starts after this many seconds."""
USUAL_SHARE = 0.7
"""What training aims to keep of the cost, where the budget does not say."""

_SPARE = 1.015, 1.05
"""A speed-up is set to between these multiples of the request, as timings and inputs vary."""
_CLOSE = 0.99
_FEWEST_TIMED, _TIMINGS, _COUNTS, _BISECTIONS = 8, 6, 12, 7
_RATES = 0.05, 0.95


@dataclass
class Tradeoff:
    """The costs of an adaptive model. MACs are counted on its device, and time on the original's.

    Time is taken in batches of `rows`, and `scores` are the router's, of which a setting is a quantile.
    """

    original: nn.Module
    model: nn.Module
    runtime: Eager
    rows: int
    inputs: list[Batch]
    scores: Sequence[float] = ()
    _macs: dict[float, float] = field(default_factory=dict, init=False)

    def at(self, setting: float) -> nn.Module:
        """Return the model at a setting."""
        return with_setting(self.model, setting, self.scores)

    def beside_original(self, setting: float) -> nn.Module:
        """Return the model at a setting, on the original's device."""
        return copy_on(self.at(setting), device_of(self.original))

    @cached_property
    def whole(self) -> float:
        """The original's mean MACs for a batch."""
        return self._mean_macs(self.original)

    def share(self, setting: float) -> float:
        """Return the mean share of the original's MACs that the model runs at a setting."""
        if setting not in self._macs:
            self._macs[setting] = self._mean_macs(self.at(setting))
        return self._macs[setting] / max(self.whole, 1)

    def time_pair(self, *settings: float, every: int = 1) -> Times:
        """Time the original and each setting, on one in `every` of the inputs."""
        timed = self._timed[:: every if len(self._timed) >= every * _FEWEST_TIMED else 1]
        return time_each(self.runtime, [self.original, *map(self.beside_original, settings)], timed)

    @cached_property
    def time_ends(self) -> tuple[float, float]:
        """The share of the original's time when nothing is skipped, and when all is that can be."""
        before, most, least = self.time_pair(0, 1, every=4).sum(1).tolist()
        return most / before, least / before

    def reaches(self, speedup: float) -> bool:
        """Tell whether any setting gives this speed-up."""
        return self.time_ends[1] * speedup <= 1

    def check(self, budget: Budget, name: str) -> None:
        """Refuse a budget that no setting meets, in time or at least in MACs."""
        timed, floor = budget.name == "speedup", self.share(1)
        if budget.name == "max_drop" or floor <= share_for(budget):
            return
        if not (timed and self.reaches(budget.value)):
            speed = f" and runs at {1 / self.time_ends[1]:.2f}x" if timed else ""
            raise BudgetError(
                f"{budget} cannot be met: with all skipped that {name} can skip, the model keeps {floor:.3f} "
                f"of the MACs{speed}. Ask for less, or choose another method."
            )

    def rate(self, budget: Budget | None) -> float:
        """Estimate the share of the skippable work that can still be done within the budget."""
        if budget is None or budget.name == "max_drop":
            most, least = self.share(0), self.share(1)
            aim = max(USUAL_SHARE, (most + least) / 2)
        elif router_of(self.model).fixed_share:  # its cost does not depend on what it will learn
            return float(np.clip(1 - self.within(budget, 0.5), *_RATES))
        elif budget.name == "speedup" and self.reaches(budget.value):
            (most, least), aim = self.time_ends, 2 / (budget.value * sum(_SPARE))
        else:
            most, least, aim = self.share(0), self.share(1), share_for(budget)
        return float(np.clip((aim - least) / max(most - least, 1e-9), *_RATES))

    def within(self, budget: Budget, start: float) -> float:
        """Find the setting for a budget in time or MACs. A speed out of reach is taken to mean MACs."""
        if budget.name != "speedup" or not self.reaches(budget.value):
            return self._within_macs(share_for(budget), start)

        def cost(setting: float) -> float:
            before, after = self.time_pair(setting).sum(1)
            return after / before

        least, most = (1 / (budget.value * spare) for spare in reversed(_SPARE))
        return find_setting(cost, self.time_ends, (least, most), start, _TIMINGS, excess=3)

    def within_drop(self, evaluator: Evaluator, before: Score, max_drop: float) -> float:
        """Bisect for the highest setting whose score drops by at most `max_drop`."""

        def passes(setting: float) -> bool:
            return broadcast(evaluator.score(self.at(setting))).drop_from(before) <= max_drop + 1e-9

        low, high = 0.0, 1.0
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if passes(middle) else (low, middle)
        if not low and not passes(low):
            raise BudgetError(
                f"Even with nothing skipped, the trained model is not within max_drop={max_drop:g} of the "
                f"original's {before}. Allow a larger drop, train for more steps, or choose 'cascade'."
            )
        return low

    def _within_macs(self, share: float, start: float) -> float:
        return find_setting(
            self.share, (self.share(0), self.share(1)), (_CLOSE * share, share), start, _COUNTS
        )

    def _mean_macs(self, model: nn.Module) -> float:
        varies = (router := router_of(model)) and not router.fixed_share
        counted = [(batch, 1) if varies else (batch.rows([0]), batch.size) for batch in self.inputs]
        total = sum(times * count_macs(model, batch.to(device_of(model))) for batch, times in counted)
        return self.rows * total / sum(batch.size for batch in self.inputs)

    @cached_property
    def _timed(self) -> list[Batch]:
        """The inputs in batches of `rows`, filled up with repeats. They overlap if they would be too few."""
        step = max(1, min(self.rows, sum(batch.size for batch in self.inputs) // _FEWEST_TIMED))
        return [
            batch.rows([(start + row) % batch.size for row in range(self.rows)]).to(device_of(self.original))
            for batch in self.inputs
            for start in range(0, batch.size, step)
        ]


def share_for(budget: Budget | None) -> float:
    """Return the share of the cost that a budget leaves."""
    if budget is None or budget.name == "max_drop":
        return USUAL_SHARE
    return budget.share or 1 / budget.value


def time_each(runtime: Eager, models: Sequence[nn.Module], inputs: Sequence[Batch]) -> Times:
    """Time each model on each input, in turn. Returns the least of a few runs, of shape (models, inputs)."""
    passes: list[list[list[float]]] = []
    if is_main():
        twins = [clone(model, share_weights=True).eval() for model in models]
        turns = [[runtime.stopwatch(twin, batch) for twin in twins] for batch in inputs]
        for stopwatch in turns[0]:
            stopwatch()
        start = time.perf_counter()
        while not passes or (len(passes) < _PASSES and time.perf_counter() - start < _SECONDS):
            passes.append([[stopwatch() for stopwatch in turn] for turn in turns])
    return np.min(broadcast(passes), axis=0).T
