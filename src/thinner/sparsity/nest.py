"""NeST, which grows a network from a sparse seed and then prunes it back."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from thinner.calibration.taps import Taps
from thinner.core.errors import DataError, ThinnerError
from thinner.core.state import in_mode, sandbox, seeded
from thinner.core.weights import at_least_float32, is_fresh
from thinner.graph.layers import Layer
from thinner.pruning import Evidence
from thinner.pruning.evidence import PASS_LOSS
from thinner.registry import register
from thinner.sparsity.goal import Goal
from thinner.sparsity.masks import Masks
from thinner.sparsity.method import Curve, MaskSchedule, ScheduledMethod
from thinner.training.optimizer import reset_state
from thinner.transforms.zeros.weights import Scores, outputs_first, size_of

_GROWING = 0.25
"""The share of the schedule in which the network grows."""
_DORMANT = 0.25
_NEW_WEIGHT_SIZE = 0.4
"""The mean size of a new unit's weights, as a share of the layer's."""
_CANDIDATES = 6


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
        groups = hidden_units_of(goal) if share else []
        dormant = [group.silence(masks, int(share * group.width)) for group in groups]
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


def bridge(gradient: Tensor, pairs: int) -> tuple[Tensor, Tensor]:
    """Make a new neuron's fan-in and fan-out from dL/dB for a matrix B (after, before) that would skip it.

    Each of the largest pairs adds +/- sqrt|G| to both, so that their product opposes the gradient G.
    """
    chosen = gradient.abs().flatten().topk(min(pairs, gradient.numel())).indices
    values, (after, before) = gradient.flatten()[chosen], torch.unravel_index(chosen, gradient.shape)
    roots = values.abs().sqrt() * (torch.randint_like(values, 2) * 2 - 1)
    fan_in = gradient.new_zeros(gradient.shape[1]).index_add_(0, before, roots)
    return fan_in, gradient.new_zeros(len(gradient)).index_add_(0, after, -roots * values.sign())


@dataclass(frozen=True)
class HiddenUnits:
    """The units between two layers. Each is a row of `producer` and some of the inputs of `consumer`."""

    producer: Layer
    consumer: Layer
    rows: Tensor
    inputs: Tensor
    """The consumer's inputs that belong to each unit, of shape (width, k)."""

    @property
    def width(self) -> int:
        """The number of units."""
        return len(self.rows)

    def silence(self, masks: Masks, count: int) -> list[int]:
        """Take all the weights from `count` units chosen at random, and return those units."""
        units = torch.randperm(self.width)[:count].tolist()
        live = {layer: masks.live(layer) for layer in (self.producer, self.consumer)}
        self.clear(live, units)
        for layer, mask in live.items():
            masks.set(layer, mask)
        return units

    def clear(self, tensors: Scores, units: list[int]) -> None:
        """Zero these units' parts of both layers' tensors."""
        tensors[self.producer][self.rows[units]] = 0
        tensors[self.consumer][:, self.inputs[units].flatten()] = 0

    def wake(self, masks: Masks, evidence: Evidence, units: list[int]) -> None:
        """Give dormant units weights: neurons by the bridging gradient, filters by trying random ones."""
        if not units:
            return
        is_filter = self.producer.window.kernel or self.consumer.window.kernel or self.inputs.shape[1] > 1
        gradient = None if is_filter else self._bridging(evidence)
        if gradient is not None:
            pairs = max(masks.counts[self.producer] // self.width, 1)
            fan_in, fan_out = map(torch.stack, zip(*(bridge(gradient, pairs) for _ in units), strict=True))
            return self._write(masks, units, fan_in, fan_out.T)
        candidates = [self._random(masks, units) for _ in range(_CANDIDATES)]
        losses = []
        for candidate in candidates:
            self._write(masks, units, *candidate)
            # A dormant channel's running variance says nothing of the new filter's.
            with sandbox(evidence.model), in_mode(evidence.model, training=True), seeded(0):
                losses.append(float(evidence.loss_on(evidence.batches[0])))
        self._write(masks, units, *candidates[losses.index(min(losses))])

    def _bridging(self, evidence: Evidence) -> Tensor | None:
        """Sum dL/d(consumer's output) times the producer's input over the samples, if their rows match."""
        seen = {}

        def tap(layer: Layer, x: Tensor, compute: Callable[[], Tensor]) -> Tensor:
            y = compute()
            seen[layer] = x.clone() if layer is self.producer else torch.zeros_like(y, requires_grad=True)
            return y if layer is self.producer else y + seen[layer]

        model = evidence.model
        with sandbox(model), torch.enable_grad():
            with Taps(model, (self.producer, self.consumer), tap):
                loss = evidence.loss_on(evidence.batches[0])
            if len(seen) < 2:
                return None
            (slope,) = torch.autograd.grad(loss, seen[self.consumer], materialize_grads=True)
        slope, x = (
            at_least_float32(t.detach()).reshape(-1, t.shape[-1]) for t in (slope, seen[self.producer])
        )
        return slope.T @ x if len(slope) == len(x) else None

    def _random(self, masks: Masks, units: list[int]) -> list[Tensor]:
        """Draw filters and the weights that read them, as dense as their layers."""
        parts = (
            masks.weight(self.producer)[self.rows[units]],
            masks.weight(self.consumer)[:, self.inputs[units].flatten()],
        )
        densities = (masks.counts[layer] / size_of(layer) for layer in (self.producer, self.consumer))
        return [
            torch.randn_like(at_least_float32(part)) * (torch.rand_like(at_least_float32(part)) < density)
            for part, density in zip(parts, densities, strict=True)
        ]

    def _write(self, masks: Masks, units: list[int], fan_in: Tensor, fan_out: Tensor) -> None:
        places = (self.rows[units],), (slice(None), self.inputs[units].flatten())
        for layer, at, values in zip((self.producer, self.consumer), places, (fan_in, fan_out), strict=True):
            weight, live = masks.weight(layer), masks.live(layer)
            weight[at], live[at] = 0, values != 0
            masks.set(layer, live)
            scaled = values * _NEW_WEIGHT_SIZE * _mean_size(weight) / _mean_size(values)
            weight[at] = scaled.nan_to_num(0.0).to(weight)
            born = torch.zeros_like(live)
            born[at] = True
            reset_state(masks.run.optimizer, masks.parameters[layer], outputs_first(layer, born))


def hidden_units_of(goal: Goal) -> list[HiddenUnits]:
    """Find the groups of single channels that one of the goal's layers makes and one other reads."""
    layers, found = {layer.weight: layer for layer in goal.layers}, []
    for group, consumers in goal.evidence.consumers.items():
        producers = group.with_role("produces")
        if len(producers) == len(consumers) == group.step == 1:
            producer, consumer = layers.get(producers[0].tensor), layers.get(consumers[0].layer.weight)
            if producer and consumer and producer is not consumer:
                inputs = consumers[0].columns[:, :: consumer.area] // consumer.area
                rows = torch.as_tensor(producers[0].positions[:, 0])
                found.append(HiddenUnits(producer, consumer, rows, inputs))
    return found


def _mean_size(values: Tensor) -> Tensor:
    """Average the magnitudes of the nonzero values."""
    return at_least_float32(values).abs().sum() / values.count_nonzero()
