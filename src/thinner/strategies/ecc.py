"""ECC: training under a cost constraint by ADMM."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from thinner.compression.meter import ECC_PAPER
from thinner.core.weights import named_tensors
from thinner.graph import Group, Member
from thinner.graph.costs import Cost
from thinner.pruning.units import outlets, unit_rows
from thinner.registry import register
from thinner.strategies.context import Proposal, StrategyContext, magnitudes
from thinner.strategies.offer import cost_at, slopes
from thinner.strategies.strategy import Strategy
from thinner.training import Hook, Run

_RAMP = 0.6
"""The budget comes down over this share of the run."""
_DESCENTS = 3


@register("ecc", "strategy", paper=ECC_PAPER, needs=("data", "steps"))
class ECC(Strategy):
    """Train with Adam while ADMM moves each group's width s, and zeroes input channels, to meet the budget.

    It minimises L + sum(r1/2 [c]+^2 + y c) + r2/2 [e]+^2 + z e, where c is a group's live channels less s,
    and e is the cost of s less the budget. So that one setting suits any model and any number of steps,
    channel scores are taken relative to their median, the cost is counted in channels, the budget comes
    down gradually, and a common factor on the widths closes whatever gap is left at the end.

    A zeroed channel has lost its weights, and a short run cannot grow them back. So, unlike in the paper, a
    group never has fewer live channels than s, and s is put back on the budget whenever it swings below it.
    """

    learning_rate: float = Field(default=1e-4, gt=0)

    def propose(self, context: StrategyContext, share: float) -> Proposal:
        model, groups = context.trainable_copy(), context.offer.whole
        members = {group: outlets(context.graph, group) for group in groups}
        hook = Constraint(members, context.shrinker.cost, share)
        adam = partial(torch.optim.Adam, lr=self.learning_rate)
        context.train(model, context.steps, [hook], optimizer=adam)
        sizes = context.offer.scaled(dict(zip(groups, hook.live, strict=True)), share)
        scores = magnitudes(context.graph, groups, outlets, 2) | hook.scores
        return Proposal(sizes, scores, named_tensors(model))


class Constraint(Hook):
    """The proximal step, the descent on s and the ascent on the duals, after each step of Adam."""

    def __init__(self, members: Mapping[Group, Sequence[Member]], cost: Cost, share: float) -> None:
        self.members, self.cost, self.share = members, cost, share
        self.widths = np.array([group.width for group in members], float)
        self.s, self.live = self.widths.copy(), self.widths.copy()
        self.y, self.z = np.zeros_like(self.widths), 0.0  # the duals
        self.scores: dict[Group, Tensor] = {}
        self._channel_cost = self._slopes().mean() or 1.0

    def setup(self, run: Run) -> None:
        self.run, self.tensors = run, named_tensors(run.model)
        self.r1 = min(0.1, 2 / run.steps)
        self.r2 = self.r1 / max(np.square(self._slopes() / self._channel_cost).sum(), 1)

    @torch.no_grad()
    def after_step(self) -> None:
        self._project()
        budget = 1 - (1 - self.share) * min(1, self.run.progress / _RAMP)
        pull = self._slopes() / self._channel_cost
        for _ in range(_DESCENTS):
            hold = self.r1 * (self.live - self.s).clip(0) + self.y
            push = (self.r2 * max(self._excess(budget), 0) + self.z) * pull
            self.s = (self.s - 0.5 / self.r1 * (push - hold)).clip(1, self.widths)
        self.y = (self.y + self.r1 * (self.live - self.s)).clip(0)
        excess = self._excess(budget)
        self.z = max(self.z + self.r2 * excess, 0)
        room = pull * (self.s < self.widths)
        self.s = (self.s - min(excess, 0) * room / (room @ room or 1)).clip(1, self.widths)

    def state_dict(self) -> dict[str, Any]:
        return {name: np.asarray(getattr(self, name)).tolist() for name in ("s", "live", "y", "z")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: np.array(value) for name, value in state.items()})

    def _project(self) -> None:
        weighted = {m.tensor: self._weighted(m.tensor) for members in self.members.values() for m in members}
        self.scores = {g: unit_rows(members, weighted).sum(1).cpu() for g, members in self.members.items()}
        live = (s.topk(int(n)).values for s, n in zip(self.scores.values(), self.live, strict=True))
        typical = float(torch.cat([*live]).median())
        for index, (group, members) in enumerate(self.members.items()):
            gone = zeroed(self.scores[group], self.s[index], self.y[index], self.r1, typical)
            gone[self.scores[group].topk(int(self.s[index])).indices] = False
            self.live[index] = group.width - int(gone.sum())
            for member in members:
                tensor = self.tensors[member.tensor]
                at = torch.as_tensor(member.positions)[gone].flatten().to(tensor.device)
                tensor.index_fill_(member.axis, at, 0)

    def _weighted(self, name: str) -> Tensor:
        """Return Adam's denominator times the squared weight, up to a factor that all tensors share."""
        weight = self.tensors[name]
        state = self.run.optimizer.state.get(weight, {})
        denominator = state.get("exp_avg_sq", weight.new_zeros(())).float().sqrt() + 1e-12
        return weight.float().square() * denominator

    def _slopes(self) -> np.ndarray:
        return np.array([*slopes(self.cost, dict(zip(self.members, self.s, strict=True))).values()])

    def _excess(self, budget: float) -> float:
        return (
            cost_at(self.cost, dict(zip(self.members, self.s, strict=True))) - budget
        ) / self._channel_cost


def zeroed(scores: Tensor, s: float, y: float, r1: float, rate: float) -> Tensor:
    """Return which channels the proximal operator zeroes, from each one's sum of denominator x weight^2."""
    beyond = scores.argsort(descending=True, stable=True).argsort() + 1 - s
    return scores < rate * (r1 * (beyond.clamp(min=0) ** 2 - (beyond - 1).clamp(min=0) ** 2) + 2 * y)
