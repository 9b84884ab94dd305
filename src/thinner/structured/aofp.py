"""AOFP, which finds harmless channels by masking random halves of them on a side path."""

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
from thinner.graph.coupling import owner
from thinner.graph.layers import find_layers
from thinner.graph.trace import flatten
from thinner.registry import register
from thinner.strategies.offer import cost_at
from thinner.structured.channels import (
    CandidateUnits,
    DenseReader,
    contributions,
    is_module,
    readers,
    scale,
    with_tensors,
)
from thinner.structured.method import NEEDS, PruningHook, Structured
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
    """The number of rows of each batch that take the side path."""

    def suits(self, parts: PrunableParts, group: Group) -> bool:
        layers = (layer for layer in find_layers(parts.graph) if group in parts.graph.groups_on(layer.inputs))
        return super().suits(parts, group) and any(is_module(parts.graph, layer) for layer in layers)

    def hook(self, channels: CandidateUnits) -> PruningHook:
        return _Oracle(self, channels)


class _Oracle(PruningHook):
    saved = (*PruningHook.saved, "dead", "candidates", "damage_sums", "passes", "unit_damage")
    method: AOFP

    def setup(self, run: Run) -> None:
        super().setup(run)
        channels = self.channels
        self.dead = torch.zeros(channels.count, dtype=torch.bool, device=channels.device)
        self.candidates, self.passes = ~self.dead, 0.0
        self.damage_sums = torch.zeros_like(channels.unit_costs)  # over this round's passes
        self.unit_damage = torch.zeros_like(channels.unit_costs)  # each unit's own, as far as it is known
        self.consumer_slices = channels.consumer_slices()
        self.readers = readers(channels, self.consumer_slices)
        self._pending: list[Tensor] = []
        self._batches: list[Batch] = []
        for reader in self.readers:
            if is_module(channels.graph, reader.layer):
                self._listen(reader)

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        self._batches.append(batch)
        return terms

    def scores(self) -> Tensor:
        return (self.unit_damage / self.channels.unit_costs).masked_fill(self.dead, -inf)

    @torch.no_grad()
    def after_step(self) -> None:
        step, rounds = self.run.step, self.method.rounds
        if self.removed is None:
            pending = sum(self._pending, 0 * self.damage_sums)
            tally = torch.cat([pending, self.damage_sums.new_tensor([len(self._batches)])])
            distributed.all_reduce([tally])
            self.damage_sums = self.damage_sums + tally[:-1].nan_to_num(0, 0, 0)
            self.passes += float(tally[-1])
            if step * rounds // self.ramp_steps != (step - 1) * rounds // self.ramp_steps:
                self._prune(self._end_round())
            if step >= self.ramp_steps:
                self._prune(self.choose())
        self._pending, self._batches = [], []
        scale(with_tensors(self.consumer_slices, self.tensors), (~self.dead).float())

    def _listen(self, reader: DenseReader) -> None:
        layer = self.model.get_submodule(reader.layer.name)
        parts, units = [], reader.slices.units
        for group, start in self.channels.starts.items():
            inside = (units >= start) & (units < start + group.width)
            if inside.any():
                parts.append((start, group.width, (units - start).where(inside, group.width)))

        def score(module: nn.Module, args: Any, kwargs: Any, y: Tensor) -> None:
            if module is layer and self.run.listening and self.removed is None:
                x = flatten([*args, *kwargs.values()])[0]
                self._pending.append(self._side_path(layer, reader, parts, x, y))

        self.attached.enter_context(layer.register_forward_hook(score, with_kwargs=True))

    @torch.no_grad()
    def _side_path(
        self,
        layer: nn.Module,
        reader: DenseReader,
        parts: list[tuple[int, int, Tensor]],
        x: Tensor,
        y: Tensor,
    ) -> Tensor:
        """Measure, for each candidate, the mean damage at the layer's output of the masks that hold it."""
        x, y = x[: self.method.examples], y[: self.method.examples].float()
        mean, gain = _mean(x, reader.dim), self._gain(reader, y)
        size = (gain * (y - _mean(y, reader.dim))).square().sum().clamp(min=1e-30)
        seed = derive_seed(self.run.step, distributed.world()[0], len(self._pending))
        random = torch.Generator().manual_seed(seed)
        damage_sums = torch.zeros_like(self.damage_sums)
        for start, width, units in parts:
            candidates = self.candidates[start : start + width]
            keys = torch.rand(len(x), width, generator=random).to(x.device)
            order = keys.where(candidates, inf).argsort(1).argsort(1)
            half = 2 * order < candidates.sum()
            for masks in (half, candidates & ~half):
                at = nn.functional.pad(masks, (0, 1))[:, units].view(len(x), *[1] * (x.ndim - 2), -1)
                change = layer.forward(torch.where(at.movedim(-1, reader.dim), mean, x)) - y
                damage = change.mul_(gain).square_().flatten(1).sum(1) / size
                damage_sums[start : start + width] += (damage[:, None] * masks).sum(0)
        return damage_sums

    def _gain(self, reader: DenseReader, y: Tensor) -> Tensor:
        """Return what the BatchNorm after the layer multiplies each of its outputs by."""
        norm = self.model.get_submodule(owner(reader.layer.mean)) if reader.layer.mean else None
        if not isinstance(norm, AnyBatchNorm) or norm.running_var is None:
            return y.new_ones(())
        gain = (norm.running_var.float() + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
        return gain.view(*[1] * (y.ndim - 1), -1).movedim(-1, reader.dim).to(y)

    def _end_round(self) -> Tensor:
        """Halve each group's candidates, and return the units that are dead if the harmless halves go."""
        channels, dead = self.channels, self.dead.cpu().clone()
        candidates, unit_damage = self.candidates.cpu(), self.unit_damage.cpu()
        damage, halves = self.damage_sums.cpu() / max(self.passes, 1), {}
        for group, start in channels.starts.items():
            at = start + candidates[start : start + group.width].nonzero()[:, 0]
            # Half of the others are masked with a unit, so the damage holds half of their own too.
            unit_damage[at] = 2 * (damage[at] - damage[at].mean() * (1 - 1 / len(at)))
            halves[group] = at[damage[at].argsort(stable=True)[: len(at) // 2]]
        for group in self._harmless({g: half for g, half in halves.items() if len(half)}, damage):
            dead[halves.pop(group)] = True
        candidates = ~dead
        for group, half in halves.items():
            if len(half) > 1:
                channels.split(candidates)[group].fill_(False)
                candidates[half] = True
        self.candidates, self.unit_damage = candidates.to(channels.device), unit_damage.to(channels.device)
        self.damage_sums, self.passes = torch.zeros_like(self.damage_sums), 0.0
        return dead.to(channels.device)

    def _harmless(self, halves: dict[Group, Tensor], damage: Tensor) -> list[Group]:
        """Choose the groups whose lower half of candidates is pruned."""
        channels, threshold, chosen = self.channels, self.method.threshold, []
        harm = {group: float(damage[half].max()) for group, half in halves.items()}
        unit_costs = channels.unit_costs.cpu()
        progress = 1 if threshold else self.run.step / self.ramp_steps
        widths = channels.kept(self.dead)
        for group in sorted(halves, key=lambda group: harm[group] / float(unit_costs[halves[group]].sum())):
            narrower = widths | {group: widths[group] - len(halves[group])}
            if (
                harm[group] < (threshold or inf)
                and narrower[group] >= channels.offer.least[group]
                and cost_at(channels.cost, narrower) >= 1 - progress * (1 - channels.share)
            ):
                widths = narrower
                chosen.append(group)
            elif not threshold and len(halves[group]) == 1:
                break
        return chosen

    def _prune(self, dead: Tensor) -> None:
        """Zero the dead units, after adding the mean output of the new ones to their readers' biases."""
        fresh = dead & ~self.dead
        if fresh.any():
            shiftable = [reader for reader in self.readers if reader.layer.shiftable]
            for layer, shift in contributions(self.model, shiftable, fresh, self._batches[-1:]).items():
                layer.shift(self.model, shift)
        self.dead = dead
        scale(with_tensors(self.consumer_slices, self.tensors), (~dead).float())


def _mean(x: Tensor, dim: int) -> Tensor:
    return x.mean([axis for axis in range(x.ndim) if axis != dim % x.ndim], keepdim=True)
