"""Approximated Oracle Filter Pruning."""

from math import inf
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from thinner.compression.parts import PrunableParts
from thinner.core import distributed
from thinner.core.batches import Batch
from thinner.core.torch_private import AnyBatchNorm
from thinner.graph import Group
from thinner.graph.couple import owner
from thinner.graph.trace import flatten
from thinner.registry import register
from thinner.strategies.offer import cost_at
from thinner.structured.channels import Channels, held, scale
from thinner.structured.method import NEEDS, Pruning, Structured
from thinner.structured.readers import Reader, contributions, is_module, readers
from thinner.training import Run, Terms
from thinner.training.stream import derive_seed


@register(
    "aofp",
    "structured",
    paper="Approximated Oracle Filter Pruning for Destructive CNN Width Optimization, Ding 2019",
    needs=NEEDS,
)
class AOFP(Structured):
    """While training, mask random halves of each group's candidates on a side path, to find harmless ones.

    A masked unit is credited with the relative damage at the next layers' outputs. After each round, the
    lower half of the candidates is pruned if its damage is under the threshold, and otherwise becomes the
    candidates. So that short rounds suffice, each example has a mask of its own and its complement. A masked
    unit gives its mean, as a pruned one will, and the damage is taken before any activation. What the budget
    still needs when the ramp ends goes by damage for its cost.
    """

    threshold: float | None = Field(default=None, gt=0)
    """By default, the halves of least damage for their cost are pruned, enough to keep pace with the ramp."""
    rounds: int = Field(default=40, ge=1)
    examples: int = Field(default=16, ge=1)
    """So many rows of each batch take the side path."""

    def suits(self, menu: PrunableParts, group: Group) -> bool:
        layers = (layer for layer in menu.layers if group in menu.graph.groups_on(layer.inputs))
        return super().suits(menu, group) and any(is_module(menu.graph, layer) for layer in layers)

    def hook(self, channels: Channels) -> Pruning:
        return _Oracle(self, channels)


class _Oracle(Pruning):
    saved = (*Pruning.saved, "dead", "candidates", "credit", "passes", "worth")
    method: AOFP

    def setup(self, run: Run) -> None:
        super().setup(run)
        channels = self.channels
        self.dead = torch.zeros(channels.count, dtype=torch.bool, device=channels.device)
        self.candidates, self.passes = ~self.dead, 0.0
        self.credit, self.worth = torch.zeros_like(channels.prices), torch.zeros_like(channels.prices)
        """The damage summed over this round's passes, and each unit's own as far as it is known."""
        self.outlets = channels.outlets()
        self.readers = readers(channels, self.outlets)
        self._pending: list[Tensor] = []
        self._batches: list[Batch] = []
        for reader in self.readers:
            if is_module(channels.graph, reader.layer):
                self._listen(reader)

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        self._batches.append(batch)
        return terms

    def scores(self) -> Tensor:
        return (self.worth / self.channels.prices).masked_fill(self.dead, -inf)

    @torch.no_grad()
    def after_step(self) -> None:
        step, rounds = self.run.step, self.method.rounds
        if self.gone is None:
            tally = torch.cat(
                [sum(self._pending, 0 * self.credit), self.credit.new_tensor([len(self._batches)])]
            )
            distributed.all_reduce([tally])
            self.credit, self.passes = (
                self.credit + tally[:-1].nan_to_num(0, 0, 0),
                self.passes + float(tally[-1]),
            )
            if step * rounds // self.ramp_steps != (step - 1) * rounds // self.ramp_steps:
                self._prune(self._end_round())
            if step >= self.ramp_steps:
                self._prune(self.choose())
        self._pending, self._batches = [], []
        scale(held(self.outlets, self.tensors), (~self.dead).float())

    def _listen(self, reader: Reader) -> None:
        layer = self.model.get_submodule(reader.layer.name)
        parts = [
            (start, group.width, (reader.slices.units - start).where(inside, group.width))
            for group, start in self.channels.starts.items()
            if (inside := (reader.slices.units >= start) & (reader.slices.units < start + group.width)).any()
        ]

        def score(module: nn.Module, args: Any, kwargs: Any, y: Tensor) -> None:
            if module is layer and self.run.listening and self.gone is None:
                self._pending.append(
                    self._side_path(layer, reader, parts, flatten([*args, *kwargs.values()])[0], y)
                )

        self.attached.enter_context(layer.register_forward_hook(score, with_kwargs=True))

    @torch.no_grad()
    def _side_path(
        self, layer: nn.Module, reader: Reader, parts: list[tuple[int, int, Tensor]], x: Tensor, y: Tensor
    ) -> Tensor:
        """For each candidate, the mean damage at the layer's output of the masks that hold it."""
        x, y = x[: self.method.examples], y[: self.method.examples].float()
        mean, gain = _mean(x, reader.dim), self._gain(reader, y)
        size = (gain * (y - _mean(y, reader.dim))).square().sum().clamp(min=1e-30)
        random = torch.Generator().manual_seed(
            derive_seed(self.run.step, distributed.world()[0], len(self._pending))
        )
        credit = torch.zeros_like(self.credit)
        for start, width, units in parts:
            candidates = self.candidates[start : start + width]
            order = (
                torch.rand(len(x), width, generator=random)
                .to(x.device)
                .where(candidates, inf)
                .argsort(1)
                .argsort(1)
            )
            half = 2 * order < candidates.sum()
            for masks in (half, candidates & ~half):
                at = nn.functional.pad(masks, (0, 1))[:, units].view(len(x), *[1] * (x.ndim - 2), -1)
                change = layer.forward(torch.where(at.movedim(-1, reader.dim), mean, x)) - y
                damage = change.mul_(gain).square_().flatten(1).sum(1) / size
                credit[start : start + width] += (damage[:, None] * masks).sum(0)
        return credit

    def _gain(self, reader: Reader, y: Tensor) -> Tensor:
        """What the BatchNorm after the layer multiplies each of its outputs by."""
        norm = self.model.get_submodule(owner(reader.layer.mean)) if reader.layer.mean else None
        if not isinstance(norm, AnyBatchNorm) or norm.running_var is None:
            return y.new_ones(())
        gain = (norm.running_var.float() + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
        return gain.view(*[1] * (y.ndim - 1), -1).movedim(-1, reader.dim).to(y)

    def _end_round(self) -> Tensor:
        """Halve each group's candidates, and return the units that are dead if the harmless halves go."""
        channels, dead, candidates, worth = (
            self.channels,
            self.dead.cpu().clone(),
            self.candidates.cpu(),
            self.worth.cpu(),
        )
        damage, halves = self.credit.cpu() / max(self.passes, 1), {}
        for group, start in channels.starts.items():
            at = start + candidates[start : start + group.width].nonzero()[:, 0]
            # Half of the others are masked with a unit, so the damage holds half of their own too.
            worth[at] = 2 * (damage[at] - damage[at].mean() * (1 - 1 / len(at)))
            halves[group] = at[damage[at].argsort(stable=True)[: len(at) // 2]]
        for group in self._harmless({g: half for g, half in halves.items() if len(half)}, damage):
            dead[halves.pop(group)] = True
        candidates = ~dead
        for group, half in halves.items():
            if len(half) > 1:
                channels.split(candidates)[group].fill_(False)
                candidates[half] = True
        self.candidates, self.worth = candidates.to(channels.device), worth.to(channels.device)
        self.credit, self.passes = torch.zeros_like(self.credit), 0.0
        return dead.to(channels.device)

    def _harmless(self, halves: dict[Group, Tensor], damage: Tensor) -> list[Group]:
        """The groups that lose their half."""
        channels, threshold, chosen = self.channels, self.method.threshold, []
        harm, prices = (
            {group: float(damage[half].max()) for group, half in halves.items()},
            channels.prices.cpu(),
        )
        pace = 1 if threshold else self.run.step / self.ramp_steps
        widths = channels.kept(self.dead)
        for group in sorted(halves, key=lambda group: harm[group] / float(prices[halves[group]].sum())):
            narrower = widths | {group: widths[group] - len(halves[group])}
            if (
                harm[group] < (threshold or inf)
                and narrower[group] >= channels.offer.least[group]
                and cost_at(channels.cost, narrower) >= 1 - pace * (1 - channels.share)
            ):
                widths = narrower
                chosen.append(group)
            elif not threshold and len(halves[group]) == 1:
                break
        return chosen

    def _prune(self, dead: Tensor) -> None:
        """Hand the mean output of the newly dead to the layers that read them."""
        if (fresh := dead & ~self.dead).any():
            shiftable = [reader for reader in self.readers if reader.layer.shiftable]
            for layer, shift in contributions(self.model, shiftable, fresh, self._batches[-1:]).items():
                layer.shift(self.model, shift)
        self.dead = dead
        scale(held(self.outlets, self.tensors), (~dead).float())


def _mean(x: Tensor, dim: int) -> Tensor:
    return x.mean([axis for axis in range(x.ndim) if axis != dim % x.ndim], keepdim=True)
