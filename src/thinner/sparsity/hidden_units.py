"""Growing a hidden unit that has no weights, between the layer that makes it and the one that reads it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from thinner.calibration.taps import Taps
from thinner.core.state import in_mode, sandbox, seeded
from thinner.graph.layers import Layer
from thinner.pruning import Evidence
from thinner.sparsity.goal import Goal
from thinner.sparsity.masks import Masks
from thinner.training.optimizer import reset_state
from thinner.transforms.zeros.weights import Scores, at_least_float32, outputs_first, size_of

_NEW_WEIGHT_SIZE = 0.4
"""The mean size of a new unit's weights, as a share of the layer's."""
_CANDIDATES = 6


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
        is_neuron = (
            not (self.producer.window.kernel or self.consumer.window.kernel) and self.inputs.shape[1] == 1
        )
        gradient = self._bridging(evidence) if is_neuron else None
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
                found.append(
                    HiddenUnits(producer, consumer, torch.as_tensor(producers[0].positions[:, 0]), inputs)
                )
    return found


def _mean_size(values: Tensor) -> Tensor:
    """Average the magnitudes of the nonzero values."""
    return at_least_float32(values).abs().sum() / values.count_nonzero()
