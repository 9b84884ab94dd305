"""What a strategy works with: proposals, and the context that costs, builds, trains and evaluates them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from thinner.calibration.sample import some_of
from thinner.compression.shrinker import BuiltModel, Shrinker
from thinner.core.batches import Batch
from thinner.core.distributed import broadcast
from thinner.core.outputs import Outputs
from thinner.core.state import clone, evaluating, sandbox, seeded
from thinner.core.weights import named_tensors
from thinner.graph import Cut, Graph, Group, Member
from thinner.graph.edits.plan import apply_edits
from thinner.graph.edits.primitives import AddBias
from thinner.graph.layers import Layer
from thinner.pruning.units import outlets, unit_rows
from thinner.strategies.offer import Offer, Sizes
from thinner.training import Hook, Terms, Trainer, TrainingOptions, TrainingSummary
from thinner.training.labels import Loss, Task, label_loss
from thinner.training.optimizer import FRESH_RATE, TUNING_RATE
from thinner.training.stream import derive_seed
from thinner.transforms.channels import removal_orders
from thinner.transforms.config import SlicedModel

_EVALUATED = 128
"""The number of fitting samples on which a candidate is evaluated. Held-out ones are left for the report."""
_REMEMBERED = 2**22
"""The original's outputs on a batch are kept if they have at most so many values."""
Weights: TypeAlias = Mapping[str, Tensor]
Scores: TypeAlias = Mapping[Group, Tensor]
"""For each group, a score for each unit. The lowest goes first."""


@dataclass(frozen=True)
class Proposal:
    """Sizes, the units to keep, and the weights if they are no longer the original's."""

    sizes: Sizes
    scores: Scores = field(default_factory=dict)
    weights: Weights | None = None
    shifts: Mapping[Layer, Tensor] = field(default_factory=dict)
    """The constant that removed units added to each layer's output. A layer without a bias gains one."""

    def slice(self, offer: Offer, *, shims: bool = True) -> SlicedModel:
        """Cut a copy of the original to these sizes, and give it these weights."""
        config = offer.config(self.sizes)
        sliced = offer.space.parts.slice(
            lambda: config,
            lambda group: broadcast(self.scores[group].argsort(stable=True)),
            shims=shims,
        )
        if frozen := [group for group in config["channels"] if group.frozen]:
            raise Frozen(frozen[0])
        if self.weights:
            sliced.trained = True
            load_kept(self.weights, sliced.model, sliced.cut)
        for layer, shift in self.shifts.items():
            if not layer.shiftable:
                apply_edits(sliced.model, [AddBias(layer=layer.name)])
                layer = replace(layer, bias=f"{layer.name}.bias")
            kept = sliced.cut.kept(layer.outputs)
            layer.shift(sliced.model, shift if kept is None else shift[torch.as_tensor(kept)])
        return sliced


class Frozen(Exception):
    """A group has failed to verify, so the offer is out of date."""


class StrategyContext:
    """Costs, builds, trains and evaluates proposals. A strategy may spend `steps` optimizer steps.

    One that trains only once may pass `checkpoint` to that run.
    """

    def __init__(
        self,
        shrinker: Shrinker,
        data: Iterable[Any],
        loss: Loss | None,
        steps: int,
        checkpoint: Path | None = None,
    ) -> None:
        self.shrinker, self.graph, self.data, self.steps = shrinker, shrinker.graph, data, steps
        self.checkpoint, self._stated_loss = checkpoint, loss
        self.loss = loss or (label_loss if shrinker.outputs.logits else None)
        parts = shrinker.parts
        layers = parts.transform("rank").calibrated(parts["rank"], shrinker.calibrator)
        self.offer = Offer(parts.with_parts(rank=layers), shrinker.cost)
        self.share = 1.0
        """The share of the cost that the model which was built last keeps."""
        self._imitation = Imitation(self.graph.model, shrinker.outputs)
        self._evaluated = some_of(shrinker.sample.fitting, _EVALUATED)
        self._wanted: dict[int, dict[str, Tensor]] = {}

    def slice(self, proposal: Proposal) -> SlicedModel:
        """Cut the model as proposed, without refitting it."""
        return proposal.slice(self.offer, shims=self.shrinker.shims)

    def build(self, proposal: Proposal) -> BuiltModel:
        """Build the whole model. Weights that were not trained make up for the cut by least squares."""
        self.share = self.offer.cost(proposal.sizes)
        return self.shrinker.build(self.slice(proposal))

    def trainable_copy(self) -> nn.Module:
        """Return a copy of the original in which every weight can be trained."""
        model = clone(self.graph.model)
        for parameter in filter(Tensor.is_floating_point, model.parameters()):
            parameter.requires_grad_()
        return model

    def train(
        self,
        model: nn.Module,
        steps: int,
        hooks: Sequence[Hook] = (),
        turn: int = 0,
        *,
        teacher: Hook | None = None,
        fresh: bool = False,
        **options: Any,
    ) -> TrainingSummary | None:
        """Lower the model's error in place, while steps are left. Runs of one `turn` see the same data.

        A `teacher` gives the loss instead, along with any that the caller of `compress` stated.
        A `fresh` model takes longer steps, in train mode.
        """
        steps = min(steps, self.steps)
        if not steps:
            return None
        self.steps -= steps
        data = self.data
        if isinstance(data, list | tuple):  # or every turn would begin with the same batches
            start = turn * steps % len(data)
            data = [*data[start:], *data[:start]]
        options = {"learning_rate": FRESH_RATE if fresh else TUNING_RATE, "channels_last": False} | options
        settings = TrainingOptions(steps=steps, seed=derive_seed(self.shrinker.seed, turn), **options)
        trainer = Trainer(data, settings, self.graph.model, self.shrinker.sample, self.graph.protected)
        loss = self._stated_loss if teacher else self.loss
        return trainer.train(model, [teacher or self._imitation, *hooks], loss=loss, train_mode=fresh)

    def error(self, model: nn.Module) -> float:
        """Return the damage against the original, plus the loss on the labels where there are any."""
        total, task, outputs = 0.0, Task(model, self.loss), self.shrinker.outputs
        with sandbox(model), evaluating(model), seeded(0):
            for index, batch in enumerate(self._evaluated):
                want = self._wanted.get(index) or self._imitation.wanted(batch)
                if sum(tensor.numel() for tensor in want.values()) <= _REMEMBERED:
                    self._wanted[index] = want
                output, on_labels = task(batch)
                damage = outputs.damage(outputs.select(output, batch), want)
                total += batch.size * (float(damage) + float(on_labels or 0))
        return broadcast(total / sum(batch.size for batch in self._evaluated) if total < inf else inf)


class Imitation(Hook):
    """Adds the damage against the original to the loss."""

    def __init__(self, original: nn.Module, outputs: Outputs) -> None:
        self.original, self.outputs = original, outputs

    def wanted(self, batch: Batch) -> dict[str, Tensor]:
        """Return the original's outputs that count."""
        with evaluating(self.original):
            return self.outputs.select(batch.run(self.original), batch)

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        return terms | {"damage": self.outputs.damage(self.outputs.select(output, batch), self.wanted(batch))}


def magnitudes(
    graph: Graph,
    groups: Iterable[Group],
    members: Callable[[Graph, Group], Sequence[Member]],
    power: int,
    weights: Weights | None = None,
) -> dict[Group, Tensor]:
    """Return the L1 or L2 norm of each unit's `filters` or `outlets`."""
    weights = weights or named_tensors(graph.model)
    return {group: unit_rows(members(graph, group), weights).norm(power, dim=1).cpu() for group in groups}


def load_kept(weights: Weights, small: nn.Module, cut: Cut) -> None:
    """Give a cut model its part of the weights."""
    for name, tensor, index in _places(small, cut):
        tensor.copy_(weights[name].detach()[index])


def with_zeros(small: nn.Module, cut: Cut) -> dict[str, Tensor]:
    """Return a cut model's weights in the original's shapes, with zeros for what has gone."""
    weights = {name: tensor.detach().clone() for name, tensor in named_tensors(cut.graph.model).items()}
    for name, tensor, index in _places(small, cut):
        weights[name].zero_()[index] = tensor
    return weights


def _places(small: nn.Module, cut: Cut) -> Iterator[tuple[str, Tensor, Any]]:
    """Yield each tensor of a cut model, with its name and its index into the original's tensor."""
    for name, tensor in named_tensors(small).items():
        if name in cut.graph.tensors and tensor.is_floating_point():
            kept = []
            for axis in cut.graph.tensors[name]:
                positions = cut.kept(axis)
                kept.append(np.arange(len(axis)) if positions is None else positions)
            yield name, tensor.detach(), tuple(map(torch.as_tensor, np.ix_(*kept)))


def least_damage_first(shrinker: Shrinker) -> Scores:
    """Score each unit by its place in the order in which the allocator would remove its group's."""
    places = {group: found.order.argsort() for group, found in removal_orders(shrinker.calibrator).items()}
    return magnitudes(shrinker.graph, set(shrinker.parts["channels"]) - set(places), outlets, 1) | places
