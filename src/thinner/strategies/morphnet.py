"""MorphNet: training with a penalty on each channel's scale that is weighted by its cost."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.weights import named_tensors
from thinner.graph import Graph, Group, Member
from thinner.graph.costs import Cost
from thinner.pruning.units import outlets
from thinner.registry import register
from thinner.strategies.context import Proposal, StrategyContext
from thinner.strategies.offer import slopes
from thinner.strategies.strategy import Strategy
from thinner.training import Hook, Run, Terms

_ALIVE = 1e-3
_TRAVEL, _FASTEST = 6.0, 0.05
"""BatchNorm's scales learn at min(_TRAVEL / steps, _FASTEST) times their size, so that they can reach 0."""


@register(
    "morphnet",
    "strategy",
    paper="MorphNet: Fast & Simple Resource-Constrained Structure Learning of Deep Networks, Gordon 2018",
    needs=("data", "steps"),
)
class MorphNet(Strategy):
    """Train with an L1 penalty on each channel's scale, weighted by its cost; drop the dead; then rescale.

    A channel's scale is its largest BatchNorm gamma or, without one, the norm of the weights that read it,
    relative to its group's mean at the start. If too few die for the budget, as in a short run, the threshold
    rises until enough do. There is one round, the width multiplier stops at the original widths, and recovery
    goes on from the trained weights where the paper starts afresh.
    """

    strength: float = Field(default=0.25, gt=0)
    """The weight of the penalty, which starts at about 2."""

    def propose(self, context: StrategyContext, share: float) -> Proposal:
        model, offer = context.trainable_copy(), context.offer
        hook = ScalePenalty(context.graph, model, offer.whole, context.shrinker.cost, self.strength)
        context.train(model, context.steps, [hook])
        scales = {group: scale.detach().cpu() for group, scale in hook.scales().items()}
        threshold, widths = _ALIVE, alive(scales)
        while offer.cost({g: offer.nearest(g, n) for g, n in widths.items()}) > share:
            threshold *= 1.03
            widths = alive(scales, threshold)
        sizes = offer.scaled({group: max(width, 1) for group, width in widths.items()}, share)
        return Proposal(sizes, scales, named_tensors(model))


class ScalePenalty(Hook):
    """Adds `strength` times the penalty to the loss of `model`, a copy of the graph's."""

    def __init__(
        self, graph: Graph, model: nn.Module, groups: Iterable[Group], cost: Cost, strength: float
    ) -> None:
        self.tensors, self.cost, self.strength = named_tensors(model), cost, strength
        norms = (op.args["weight"] for op in graph.traces[0].ops if op.name == "batch_norm")
        gammas = {weight.name for weight in norms if weight}
        self._gammas = {group: [m for m in group.members if m.tensor in gammas] for group in groups}
        self._outlets = {group: outlets(graph, group) for group in self._gammas}
        self._means = {group: float(self._scale(group).detach().mean()) or 1.0 for group in self._gammas}

    def setup(self, run: Run) -> None:
        names = dict.fromkeys(member.tensor for members in self._gammas.values() for member in members)
        rate, gammas = min(_TRAVEL / run.steps, _FASTEST), [self.tensors[name] for name in names]
        each = [{"params": [gamma], "lr": rate * float(gamma.detach().abs().mean())} for gamma in gammas]
        self.optimizer = torch.optim.Adam(each) if each else None

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        return terms | {"cost": self.strength * penalty(self.cost, self.scales())}

    def scales(self) -> dict[Group, Tensor]:
        """Return each unit's scale."""
        return {group: self._scale(group) / mean for group, mean in self._means.items()}

    def _scale(self, group: Group) -> Tensor:
        if gammas := self._gammas[group]:
            return self._rows(gammas).abs().amax(1)
        return self._rows(self._outlets[group]).norm(dim=1)

    def _rows(self, members: Iterable[Member]) -> Tensor:
        slices = (self.tensors[m.tensor].movedim(m.axis, 0)[torch.as_tensor(m.positions)] for m in members)
        return torch.cat([part.flatten(1).float() for part in slices], 1)


def alive(scales: Mapping[Group, Tensor], threshold: float = _ALIVE) -> dict[Group, int]:
    """Count the units of each group that have a scale above the threshold."""
    return {group: int((scale.abs() > threshold).sum()) for group, scale in scales.items()}


def penalty(cost: Cost, scales: Mapping[Group, Tensor]) -> Tensor:
    """Return the sum over layers of C (alive_out sum |gamma_in| + alive_in sum |gamma_out|).

    Gathered by group, the factor on sum |gamma| is the slope of the cost at the living widths.
    """
    each = slopes(cost, alive(scales))
    return torch.stack([each[group] * scale.abs().sum() for group, scale in scales.items()]).sum()
