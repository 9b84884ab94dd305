"""What the searches among subnets work with: proposals that also skip blocks and shrink kernels."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from thinner.compression.shrinker import BuiltModel, Shrinker
from thinner.core.batches import Batch
from thinner.core.state import freezing
from thinner.elastic.samplers import Sharing, SubnetSampler
from thinner.elastic.supernet import Choices, Supernet, find_norms, find_stages, reorder
from thinner.graph import Graph, Group, Member
from thinner.graph.costs import Counted
from thinner.nn.overlay import Change, Overlay
from thinner.pruning.units import outlets
from thinner.strategies import Proposal, Strategy, StrategyContext
from thinner.strategies.context import Frozen, Scores, Weights
from thinner.strategies.offer import Offer, slopes
from thinner.training.batchnorm import match_batchnorm, recalibrate_batchnorm
from thinner.training.hooks import TASK, Hook, total
from thinner.training.labels import Task
from thinner.transforms.config import CompressionConfig
from thinner.transforms.kernel_size import Conv, KernelSizes, find_convs

Gates = Mapping[Group, Tensor]
"""A factor for each unit or, as a matrix, how much each unit's readers get of each unit."""


class ElasticStrategy(Strategy):
    """A search that trains one network for all its candidates."""

    def make_context(self, ways: Collection[str], *arguments: Any) -> "ElasticContext":
        return ElasticContext(ways, *arguments)

    def propose(self, context: StrategyContext, share: float) -> Proposal:
        assert isinstance(context, ElasticContext)
        return self.search(context, share)

    def search(self, context: "ElasticContext", share: float) -> Proposal:
        """Return sizes that keep at most this share of the cost, usually through `context.proposal`."""
        raise NotImplementedError


class ElasticContext(StrategyContext):
    """A context whose proposals may also skip the last blocks of `stages`, and shrink kernels."""

    def __init__(self, ways: Collection[str], shrinker: Shrinker, *rest: Any) -> None:
        super().__init__(shrinker, *rest)
        graph, parts = self.graph, shrinker.parts
        self.stages = find_stages(graph, parts["blocks"])
        self.norms = find_norms(graph.model, graph.protected)
        # Time and energy are not in proportion to a kernel's area.
        self._has_kernels = "kernels" in ways and isinstance(shrinker.cost, Counted)
        self.offer = Offer(parts.with_parts(kernels=self.convs(1)), shrinker.cost)
        self.calibration = _without_lone_rows(shrinker.sample.fitting)
        self._evaluated = _without_lone_rows(self._evaluated)

    def convs(self, least: int) -> list[Conv]:
        """Return the convolutions whose kernels may shrink, to no less than this."""
        return find_convs(self.graph, least) if self._has_kernels else []

    def skipping(
        self, skips: Iterable[int], kernels: Mapping[Conv, KernelSizes] | None = None
    ) -> CompressionConfig:
        """Return the config that skips the last so many blocks of each stage, and has these kernels."""
        stages = zip(self.stages, skips, strict=True)
        blocks = {block: True for stage, skip in stages for block in list(stage)[len(stage) - skip :]}
        return CompressionConfig({"blocks": blocks, "kernels": kernels or {}})

    def smooth_cost(self, widths: Mapping[Group, Tensor], shares: Mapping[Any, Tensor]) -> Tensor:
        """Return the cost, with its gradient, of fractional widths and of the shares that some parts keep."""
        space, at = self.offer.space, {group: float(width.detach()) for group, width in widths.items()}
        cost, by_unit = torch.zeros(()), dict.fromkeys(at, 0.0)
        for charges in space.charge_sets:
            parts = [*charges.blocks, *(variable.part for variable in charges.scaled)]
            share = prod((shares[part] for part in parts if part in shares), start=torch.ones(()))
            cost = cost + share * sum(float(charge.at(at)) for charge in charges.charges)
            for group, slope in slopes(space.cost, at, charges.charges).items():
                by_unit[group] += float(share.detach()) * slope
        gradients = (slope * (widths[group] - widths[group].detach()) for group, slope in by_unit.items())
        return cost + sum(gradients)  # each of which has the value 0

    def loss_on(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the error on one batch, with its gradient."""
        output, on_labels = Task(model, self.loss)(batch)
        return total(self._imitation.loss(batch, output, {} if on_labels is None else {TASK: on_labels}))

    def choices(self, least: float, share: float) -> Choices:
        """Return each group's widths down to a share of it, or all of them if the budget needs that."""
        floors = self.offer.floors(least, share)
        return {group: sizes[sizes >= floors[group]].tolist() for group, sizes in self.offer.sizes.items()}

    def learn(self, model: nn.Module, hook: Hook) -> None:
        """Spend all the steps on a copy of the original, after matching its BatchNorm to the data."""
        with freezing(model, self.graph.protected):
            match_batchnorm(model, self.calibration)
        resumable = bool(self.checkpoint)
        self.train(model, self.steps, [hook], checkpoint=self.checkpoint, keep_checkpoint=resumable)

    def share_weights(self, net: Supernet, sampler: SubnetSampler) -> None:
        """Spend the steps on a supernet, which is left using the statistics of each batch."""
        if frozen := [group for group in self.offer.whole if group.frozen]:
            raise Frozen(frozen[0])
        self.learn(net.model, Sharing(sampler, self.shrinker.outputs, self.loss, batch_statistics=True))
        net.switch.batch_statistics = True

    def proposal(
        self,
        fixed: CompressionConfig,
        widths: Mapping[Group, float],
        scores: Scores,
        weights: Weights,
        share: float,
    ) -> Proposal:
        """Adopt as many of the `fixed` changes as the budget needs, and fit the widths by a common factor."""
        kernels, blocks = dict(fixed["kernels"]), dict(fixed["blocks"])
        while True:
            self.offer = self.offer.with_fixed(CompressionConfig({"kernels": kernels, "blocks": blocks}))
            undone = kernels or blocks
            if not undone or self.offer.cost({}) >= share:
                break
            del undone[next(iter(undone))]
        drops = self.offer.fixed.drops
        left = {g: max(n, 1) for g, n in widths.items() if not all(drops(m.tensor) for m in g.members)}
        return Proposal(self.offer.scaled(left, share), scores, weights)

    def build(self, proposal: Proposal) -> BuiltModel:
        """Build the model. A smaller kernel's weights are in the centre of the proposal's."""
        built = super().build(_sorted_by_kernel(proposal, self.offer.fixed["kernels"].values()))
        recalibrate_batchnorm(built.model, self.calibration, self.graph.protected)
        return built


def gate_optimizer(logits: Iterable[Tensor], steps: int) -> torch.optim.Optimizer:
    """Return Adam for an architecture's logits, at a rate that lets them move by about 8 over the run."""
    return torch.optim.Adam(logits, min(8.0 / steps, 0.2))


def _without_lone_rows(batches: list[Batch]) -> list[Batch]:
    """Leave out batches of one sample, on which BatchNorm has no statistics, unless all are such."""
    return [batch for batch in batches if batch.size > 1] or batches


def _sorted_by_kernel(proposal: Proposal, mixes: Iterable[KernelSizes]) -> Proposal:
    """Put the units that stay in the order of their kernels' sizes."""
    weights = {name: tensor.detach().clone() for name, tensor in (proposal.weights or {}).items()}
    for mix in mixes:
        if group := mix.group:
            sizes, order = torch.as_tensor(mix.at(proposal.sizes)), torch.arange(group.width)
            kept = proposal.scores[group].argsort(stable=True).flip(0)[: len(sizes)]
            order[kept.sort().values] = kept[sizes.argsort(stable=True)]
            reorder(weights, {group: order})
    return replace(proposal, weights=weights)


class Gated(Overlay):
    """Runs a copy of the graph's model under batch statistics, with the gates and weights of `current()`."""

    def __init__(
        self,
        graph: Graph,
        model: nn.Module,
        norms: list[str],
        current: Callable[[], tuple[Gates, dict[str, Tensor]]],
    ) -> None:
        super().__init__(model, norms)
        self.batch_statistics, self.current = True, current
        self._outlets = {group: outlets(graph, group) for group in graph.free}
        self._positions: dict[Member, Tensor] = {}

    def changes(self) -> Iterator[Change]:
        gates, tensors = self.current()
        for group, gate in gates.items():
            for member in self._outlets[group]:
                weight = tensors.get(member.tensor, self.tensor(member.tensor))
                tensors[member.tensor] = self._gated(weight, member, gate.to(weight))
        return self.replacing(tensors)

    def _gated(self, weight: Tensor, member: Member, gate: Tensor) -> Tensor:
        if member not in self._positions:
            self._positions[member] = torch.as_tensor(member.positions, device=weight.device).flatten()
        at, axis = self._positions[member], member.axis
        rows = weight.movedim(axis, 0).index_select(0, at)
        units = rows.reshape(len(gate), -1)
        units = gate[:, None] * units if gate.ndim == 1 else gate.T @ units
        return weight.index_copy(axis, at, units.to(weight).view(rows.shape).movedim(0, axis))
