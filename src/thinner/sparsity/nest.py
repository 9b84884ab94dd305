"""NeST, which grows a network from a sparse seed and then prunes it back."""

from math import ceil
from typing import ClassVar

import torch
from pydantic import Field

from thinner.core.errors import DataError, ThinnerError
from thinner.core.weights import is_fresh
from thinner.pruning.evidence import PASS_LOSS
from thinner.registry import register
from thinner.sparsity.goal import Goal
from thinner.sparsity.hidden_units import hidden_units_of
from thinner.sparsity.masks import Masks
from thinner.sparsity.method import ScheduledMethod
from thinner.sparsity.schedule import Curve, MaskSchedule
from thinner.transforms.zeros.weights import Scores

_GROWING = 0.25
"""The share of the schedule in which the network grows."""
_DORMANT = 0.25


@register(
    "nest",
    "sparsity",
    paper="NeST: A Neural Network Synthesis Tool Based on a Grow-and-Prune Paradigm (Dai et al., 2017)",
    needs=("steps",),
)
class Nest(ScheduledMethod):
    """Grow links, neurons and filters from a sparse seed, and then prune in many small rounds.

    Links grow where |dL/dw| is largest. A new neuron bridges the pairs of neurons, one layer before and one
    after it, with the largest gradient between them, and a new filter is the best of some random ones.
    Pruning goes by |w| over the standard deviation of the BatchNorm after it. The paper widens layers and
    stops at a target accuracy; here units wake within the model's own widths, on a schedule.
    """

    seed_size: float = Field(default=2.0, ge=1)
    """The weights of the seed, as a multiple of those at the end."""
    peak_size: float = Field(default=3.0, ge=1)
    """The weights when growth stops, as a multiple of those at the end."""
    dormant: float | None = Field(default=None, ge=0, lt=1)
    """The share of the hidden units that the seed lacks. By default, a quarter of an untrained model's."""
    curve: Curve = "linear"

    span: ClassVar[tuple[float, float]] = (0.0, 0.7)
    updates: ClassVar[int] = 56

    def check(self, goal: Goal) -> None:
        super().check(goal)
        if self.dormant and goal.pattern.columns * goal.pattern.rows > 1:
            raise ThinnerError("New neurons do not follow a pattern. Leave out pattern, or dormant.")
        if self.dormant and not _can_wake(goal):
            raise DataError(f"Growing neurons needs data and a loss. {PASS_LOSS}")

    def begin(self, masks: Masks, goal: Goal) -> None:
        share, schedule = self.dormant, self.schedule(masks.run.steps)
        if share is None:
            share = _DORMANT if _can_wake(goal) and is_fresh(goal.evidence.model) else 0
        if _peak_step(schedule) <= schedule.start + schedule.every:  # no update would wake them
            share = 0
        dormant = (
            [group.silence(masks, int(share * group.width)) for group in hidden_units_of(goal)]
            if share
            else []
        )
        self.prune(masks, goal, _zeros_made(goal, self.seed_size))
        masks.memory |= {"dormant": dormant, "updated": 0}
        if not schedule.end:
            self.prune(masks, goal)

    def before_update(self, masks: Masks, goal: Goal) -> None:
        schedule = self.schedule(masks.run.steps)
        left = _peak_step(schedule) - masks.run.step
        if left > 0 and self.due(masks) is not None:
            self._grow(masks, goal, ceil(left / schedule.every))
        masks.mask_gradients()

    def after_update(self, masks: Masks, goal: Goal) -> None:
        masks.mask_weights()
        schedule = self.schedule(masks.run.steps)
        if masks.run.step >= _peak_step(schedule) and (left := self.due(masks)) is not None:
            left = min(left / (schedule.left(_peak_step(schedule)) or 1), 1)
            self.prune(masks, goal, _zeros_made(goal, self.peak_size**left))

    def scores(self, masks: Masks, goal: Goal) -> Scores:
        scores = super().scores(masks, goal)
        for layer in masks.layers:
            if layer.mean and self.score == "magnitude":
                norm = masks.run.model.get_submodule(layer.mean.rpartition(".")[0])
                spread = (getattr(norm, "running_var", torch.ones(1)) + getattr(norm, "eps", 0)).sqrt()
                scores[layer] /= spread.to(scores[layer]).view(-1, *[1] * (scores[layer].ndim - 1))
        return scores

    def _grow(self, masks: Masks, goal: Goal, updates: int) -> None:
        """Grow this update's share of the weights that are still missing from the peak."""
        growth_scores = {layer: masks.gradient(layer).abs() for layer in masks.layers}
        dormant, masks.memory["dormant"] = masks.memory["dormant"], []
        for group, units in zip(hidden_units_of(goal) if dormant else [], dormant, strict=True):
            waking = ceil(len(units) / updates)
            group.wake(masks, goal.evidence, units[:waking])
            group.clear(growth_scores, units[waking:])
            masks.memory["dormant"].append(units[waking:])
        peak = goal.counts(self.distribution, self.scores(masks, goal), _zeros_made(goal, self.peak_size))
        for layer, count in dict(masks.counts).items():
            if (more := (peak[layer] - count) // updates) > 0:
                masks.set(layer, masks.grown(layer, masks.live(layer), growth_scores[layer], count + more))


def _peak_step(schedule: MaskSchedule) -> int:
    """Return the step at which growing gives way to pruning."""
    return schedule.start + int(_GROWING * (schedule.end - schedule.start))


def _can_wake(goal: Goal) -> bool:
    evidence, single = goal.evidence, goal.pattern.rows == goal.pattern.columns == 1
    return single and evidence.has_data and bool(evidence.has_labels or evidence.loss)


def _zeros_made(goal: Goal, multiple: float) -> float:
    """Return the share of the goal's zeros that a model has with this multiple of its weights."""
    return max(1 - (multiple - 1) * goal.total / max(goal.size - goal.total, 1), 0.0)
