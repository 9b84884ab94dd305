"""What a strategy works with."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from thinner.calibration.sample import some_of
from thinner.compression.shrinker import Shrinker, Shrunk
from thinner.compression.sliced import SlicedModel
from thinner.core.batches import Batch
from thinner.core.distributed import broadcast
from thinner.core.outputs import Outputs
from thinner.core.state import clone, evaluating, freezing, sandbox, seeded
from thinner.graph.edits.plan import apply_edits
from thinner.graph.edits.primitives import AddBias
from thinner.graph.layers import Layer
from thinner.strategies.offer import Offer, Sizes
from thinner.strategies.weights import Scores, Weights, carve
from thinner.training import Hook, Run, Terms, TrainingOptions, TrainingSummary, fit
from thinner.training.labels import Loss, Task, label_loss
from thinner.training.optimizer import FRESH_RATE, TUNING_RATE
from thinner.training.stream import derive_seed

_JUDGED = 128
"""So many of the fitting samples judge a candidate. The held-out ones are left for the report."""
_REMEMBERED = 2**22
"""The original's outputs on a batch are kept if they have at most so many values."""


@dataclass(frozen=True)
class Proposal:
    """Sizes, the units to keep, and the weights if they are no longer the original's."""

    sizes: Sizes
    scores: Scores = field(default_factory=dict)
    weights: Weights | None = None
    shifts: Mapping[Layer, Tensor] = field(default_factory=dict)
    """What the units that go added to the outputs of layers, which gain a bias for it if they must."""

    def outline(self, offer: Offer, *, shims: bool = True) -> SlicedModel:
        """The cut alone, with these weights."""
        design = offer.design(self.sizes)
        outline = SlicedModel.of(
            offer.space.menu.graph,
            lambda: design,
            lambda group: broadcast(self.scores[group].argsort(stable=True)),
            shims=shims,
        )
        if frozen := [group for group in design.widths if group.frozen]:
            raise Frozen(frozen[0])
        if self.weights:
            carve(self.weights, outline.model, outline.cut)
        for layer, shift in self.shifts.items():
            if not layer.shiftable:
                apply_edits(outline.model, [AddBias(layer=layer.name)])
                layer = replace(layer, bias=f"{layer.name}.bias")
            kept = outline.cut.kept(layer.outputs)
            layer.shift(outline.model, shift if kept is None else shift[torch.as_tensor(kept)])
        return outline


class Frozen(Exception):
    """A group has failed to verify, so the offer is out of date."""


class StrategyContext:
    """Costs, builds, trains and judges proposals. A strategy may spend `steps` optimizer steps.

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
        layers = list(shrinker.forms) if shrinker.menu.factorable else []
        self.offer = Offer(replace(shrinker.menu, factorable=layers), shrinker.cost)
        self.share = 1.0
        """Of the cost, what the model that was last built keeps."""
        self._imitation = Imitation(self.graph.model, shrinker.outputs)
        self._judged = some_of(shrinker.sample.fitting, _JUDGED)
        self._wanted: dict[int, dict[str, Tensor]] = {}

    def outline(self, proposal: Proposal) -> SlicedModel:
        """The cut alone, with the proposal's weights."""
        return proposal.outline(self.offer, shims=self.shrinker.shims)

    def build(self, proposal: Proposal) -> Shrunk:
        """The whole model. Weights that were not trained make up for the cut by least squares."""
        self.share = self.offer.cost(proposal.sizes)
        shrunk = self.shrinker.build(outline := self.outline(proposal))
        return replace(shrunk, model=outline.model) if proposal.weights else shrunk

    def thawed(self) -> nn.Module:
        """A copy of the original in which every weight can be trained."""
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
        if not (steps := min(steps, self.steps)):
            return None
        self.steps -= steps
        data = self.data
        if isinstance(data, list | tuple):  # or every turn would begin with the same batches
            start = turn * steps % len(data)
            data = [*data[start:], *data[:start]]
        sample, seed = self.shrinker.sample, derive_seed(self.shrinker.seed, turn)
        rate = FRESH_RATE if fresh else TUNING_RATE
        with torch.enable_grad(), freezing(model, self.graph.protected):
            return fit(
                model,
                sample.alike(self.graph.model, data),
                TrainingOptions(steps=steps, seed=seed, learning_rate=rate, **options),
                hooks=[teacher or self._imitation, *hooks, *[FreezeNormStats(self.graph.protected)] * fresh],
                loss=self._stated_loss if teacher else self.loss,
                held_out=sample.unseen,
                train_mode=fresh,
                origin=self.graph.model,
            )

    def error(self, model: nn.Module) -> float:
        """The damage against the original, plus the loss on the labels where there are any."""
        total, task, outputs = 0.0, Task(model, self.loss), self.shrinker.outputs
        with sandbox(model), evaluating(model), seeded(0):
            for index, batch in enumerate(self._judged):
                want = self._wanted.get(index) or self._imitation.wanted(batch)
                if sum(tensor.numel() for tensor in want.values()) <= _REMEMBERED:
                    self._wanted[index] = want
                output, on_labels = task(batch)
                damage = outputs.damage(outputs.select(output, batch), want)
                total += batch.size * (float(damage) + float(on_labels or 0))
        return broadcast(total / sum(batch.size for batch in self._judged) if total < inf else inf)


class FreezeNormStats(Hook):
    """Keeps in eval mode the modules whose buffers must not change."""

    def __init__(self, protected: Iterable[str]) -> None:
        self.protected = set(protected)

    def setup(self, run: Run) -> None:
        for name in self.protected & dict(run.model.named_buffers()).keys():
            run.model.get_submodule(name.rpartition(".")[0]).training = False


class Imitation(Hook):
    """Adds the damage against the original to the loss."""

    def __init__(self, original: nn.Module, outputs: Outputs) -> None:
        self.original, self.outputs = original, outputs

    def wanted(self, batch: Batch) -> dict[str, Tensor]:
        """The original's outputs that count."""
        with evaluating(self.original):
            return self.outputs.select(batch.run(self.original), batch)

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        return terms | {"damage": self.outputs.damage(self.outputs.select(output, batch), self.wanted(batch))}
