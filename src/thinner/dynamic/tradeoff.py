"""What an adaptive model costs at each setting, and the setting that meets a budget.

A setting is one number, from 0 to 1, for how much of its work the model skips.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from thinner.backends.pytorch import Eager
from thinner.calibration.metrics import Evaluator, Score
from thinner.compression.budget import Budget
from thinner.core.batches import Batch
from thinner.core.distributed import broadcast, is_main
from thinner.core.errors import BudgetError
from thinner.core.outputs import outputs_on
from thinner.core.state import clone, copy_on
from thinner.core.timing import Times
from thinner.core.weights import device_of
from thinner.graph.costs import count_macs
from thinner.nn.routers import router_of
from thinner.nn.routers.base import FAR

_SCORES = 1024
"""At most this many scores are kept of one gate's answer to one batch."""
_PASSES, _SECONDS = 3, 2.0
"""No further pass over the inputs starts after this many seconds."""
USUAL_SHARE = 0.7
"""What training aims to keep of the cost, where the budget does not say."""

_SPARE = 1.015, 1.05
"""A speed-up is set to between these multiples of the request, as timings and inputs vary."""
_CLOSE = 0.99
_FEWEST_TIMED, _TIMINGS, _COUNTS, _BISECTIONS = 8, 6, 12, 7
_RATES = 0.05, 0.95


def with_setting(model: nn.Module, setting: float, scores: Sequence[float] = ()) -> nn.Module:
    """Return a copy that shares the weights, with its threshold at the `setting` quantile of the scores.

    For a router that skips a fixed share, the setting is the threshold itself.
    """
    twin = clone(model, share_weights=True)
    router = router_of(twin)
    if not router.fixed_share:
        setting = -FAR if setting <= 0 else FAR if setting >= 1 else float(np.quantile(scores, setting))
    router.threshold.value.fill_(setting)
    return twin


def score_inputs(model: nn.Module, batches: Sequence[Batch], count: int) -> tuple[list[float], list[Batch]]:
    """Return the scores that the router gives when nothing is skipped, and up to `count` typical rows.

    The rows are evenly spaced from the easiest to the hardest, so their mean cost is close to the whole's.
    """
    twin, scores, hardness = with_setting(model, 0), list[float](), list[float]()
    for batch in batches:
        seen = _scores(twin, batch)
        hardness += sum((found.mean(1) for found in seen), torch.zeros(batch.size)).tolist()
        for found in seen:
            scores += found.flatten()[torch.randperm(found.numel())[:_SCORES]].tolist()
    scores, hardness = broadcast((scores, hardness))
    rows = [(batch, row) for batch in batches for row in range(batch.size)]
    count = min(count, len(rows))
    chosen = np.argsort(hardness, kind="stable")[((np.arange(count) + 0.5) * len(rows) / count).astype(int)]
    return scores, [batch.rows([row]) for batch, row in (rows[at] for at in chosen)]


def _scores(model: nn.Module, batch: Batch) -> list[Tensor]:
    seen: list[Tensor] = []
    router = router_of(model)
    if not router.fixed_share:
        with router.threshold.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            outputs_on(model, [batch.to(device_of(model))])
    return [found.float().clamp(-FAR, FAR).reshape(batch.size, -1).cpu() for found in seen]


def find_setting(
    cost: Callable[[float], float],
    ends: tuple[float, float],
    band: tuple[float, float],
    start: float,
    trials: int,
    excess: float = np.inf,
) -> float:
    """Find a setting whose cost lies in `band`, by secants within a bracket. `ends` are the costs at 0 and 1.

    Failing that, return the nearest that was tried, where a cost above the band counts `excess` times.
    """
    (least, most), low, high = band, 0.0, 1.0
    if ends[0] <= most:
        return low
    tried, setting = {low: ends[0], high: ends[1]}, float(np.clip(start, 0.02, 0.98))
    for trial in range(trials):
        before = next(reversed(tried))
        tried[setting] = found = cost(setting)
        if least <= found <= most:
            return setting
        low, high = (setting, high) if found > most else (low, setting)
        before = before if trial else high if found > most else low
        slope = (found - tried[before]) / (setting - before)
        guess = setting + ((least + most) / 2 - found) / slope if slope < 0 else low
        setting = guess if low < guess < high else (low + high) / 2
    return min(tried, key=lambda at: (tried[at] - most) * excess if tried[at] > most else least - tried[at])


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
            share, ends = share_for(budget), (self.share(0), self.share(1))
            return find_setting(self.share, ends, (_CLOSE * share, share), start, _COUNTS)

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
