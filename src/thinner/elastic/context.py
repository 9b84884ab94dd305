"""What the searches among subnets work with."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from thinner.compression.shrinker import Shrinker, Shrunk
from thinner.core.batches import Batch
from thinner.core.state import freezing
from thinner.elastic.followers import Choices
from thinner.elastic.offer import Mix, Shape, ShapedOffer
from thinner.elastic.parts import Conv, cropping, find_convs, find_norms, find_stages
from thinner.elastic.samplers import Sharing, SubnetSampler
from thinner.elastic.sorting import reorder
from thinner.elastic.supernet import Supernet
from thinner.graph import Group
from thinner.graph.blocks import Block
from thinner.graph.cost.budgets import Counted
from thinner.graph.edits import Factor, apply_edits
from thinner.graph.edits.growing import Branch
from thinner.nn.switch import centre, padding_for
from thinner.strategies import Proposal, Strategy, StrategyContext
from thinner.strategies.context import Frozen
from thinner.strategies.weights import Scores, Weights
from thinner.training.batchnorm import match_batchnorm, recalibrate_batchnorm
from thinner.training.hooks import TASK, Hook, total
from thinner.training.labels import Task


class ElasticStrategy(Strategy):
    """A search that trains one network for all its candidates. It is given an `ElasticContext`."""

    ways: ClassVar[tuple[str, ...]] = ("channels",)
    """What it may shrink. `using` narrows that to the ways that it names, so to no kernels."""

    def propose(self, context: StrategyContext, share: float) -> Proposal:
        assert isinstance(context, ElasticContext)
        return self.search(context, share)

    def search(self, context: "ElasticContext", share: float) -> Proposal:
        """As `propose`."""
        raise NotImplementedError


class ElasticContext(StrategyContext):
    """Its proposals may also skip the last blocks of `stages`, and shrink kernels."""

    offer: ShapedOffer

    def __init__(self, ways: Iterable[str], shrinker: Shrinker, *rest: Any) -> None:
        super().__init__(shrinker, *rest)
        graph, menu, cost = self.graph, shrinker.menu, shrinker.cost
        self.stages, self.norms = find_stages(graph, menu.blocks), find_norms(graph.model, graph.protected)
        # Time and energy are not in proportion to a kernel's area.
        self._has_kernels = "kernels" in ways and isinstance(cost, Counted)
        names = [conv.name for conv in self.convs(1)]
        self.offer = ShapedOffer(menu, cost, [*(block for stage in self.stages for block in stage), *names])
        self.calibration, self._judged = map(_without_lone_rows, (shrinker.sample.fitting, self._judged))

    def convs(self, least: int) -> list[Conv]:
        """The convolutions whose kernels may shrink, to no less than this."""
        return find_convs(self.graph, least) if self._has_kernels else []

    def skipped(self, skips: Iterable[int]) -> list[Block]:
        """The last so many blocks of each stage."""
        return [
            b for stage, skip in zip(self.stages, skips, strict=True) for b in [*stage][len(stage) - skip :]
        ]

    def loss_on(self, model: nn.Module, batch: Batch) -> Tensor:
        """The error on one batch, with its gradient."""
        output, on_labels = Task(model, self.loss)(batch)
        return total(self._imitation.loss(batch, output, {} if on_labels is None else {TASK: on_labels}))

    def choices(self, least: float, share: float) -> Choices:
        """Each group's widths down to a share of it, or all of them if the budget needs that."""
        floors = {group: self.offer.nearest(group, least * group.width) for group in self.offer.whole}
        floors = floors if self.offer.cost(floors) <= share else self.offer.least
        return {group: sizes[sizes >= floors[group]].tolist() for group, sizes in self.offer.sizes.items()}

    def learn(self, model: nn.Module, hook: Hook) -> None:
        """Spend the steps on a copy of the original. At first the statistics of a batch change nothing."""
        with freezing(model, self.graph.protected):
            match_batchnorm(model, self.calibration)
        self.train(
            model, self.steps, [hook], checkpoint=self.checkpoint, keep_checkpoint=bool(self.checkpoint)
        )

    def share_weights(self, net: Supernet, sampler: SubnetSampler) -> None:
        """Spend the steps on a supernet, which is left using the statistics of each batch."""
        if frozen := [group for group in self.offer.whole if group.frozen]:
            raise Frozen(frozen[0])
        self.learn(net.model, Sharing(sampler, self.shrinker.outputs, self.loss, batch_statistics=True))
        net.switch.batch_statistics = True

    def proposal(
        self, shape: Shape, widths: Mapping[Group, float], scores: Scores, weights: Weights, share: float
    ) -> Proposal:
        """Adopt as much of a shape as the budget needs, and fit the widths to it by a common factor."""
        while (shape.dropped or shape.kernels) and self.offer.shaped(shape).cost({}) < share:
            shape = shape.relaxed()
        self.offer = self.offer.shaped(shape)
        drops = self.offer.design({}).drops
        left = {g: max(n, 1) for g, n in widths.items() if not all(drops(m.tensor) for m in g.members)}
        return Proposal(self.offer.scaled(left, share), scores, weights)

    def build(self, proposal: Proposal) -> Shrunk:
        """A smaller kernel's weights are in the centre of the proposal's."""
        drops = self.offer.design({}).drops
        kernels = {
            conv: mix
            for conv, mix in self.offer.shape.kernels.items()
            if mix.at(proposal.sizes).min() < conv.sizes[0] and not drops(conv.name)
        }
        shrunk = super().build(_by_kernel(proposal, kernels.values()))
        for conv, mix in kernels.items():
            _shrink(shrunk.model, conv, sorted(mix.at(proposal.sizes).tolist()))
        recalibrate_batchnorm(shrunk.model, self.calibration, self.graph.protected)
        changed = {conv.name for conv in kernels}
        return replace(shrunk, pairs=[pair for pair in shrunk.pairs if pair.original.name not in changed])


def _without_lone_rows(batches: list[Batch]) -> list[Batch]:
    """The batches that can have statistics, if any can."""
    return [batch for batch in batches if batch.size > 1] or batches


def _by_kernel(proposal: Proposal, mixes: Iterable[Mix]) -> Proposal:
    """Put the units that stay in the order of their kernels' sizes."""
    weights = {name: tensor.detach().clone() for name, tensor in (proposal.weights or {}).items()}
    for mix in mixes:
        if group := mix.group:
            sizes, order = torch.as_tensor(mix.at(proposal.sizes)), torch.arange(group.width)
            kept = proposal.scores[group].argsort(stable=True).flip(0)[: len(sizes)]
            order[kept.sort().values] = kept[sizes.argsort(stable=True)]
            reorder(weights, {group: order})
    return replace(proposal, weights=weights)


def _shrink(model: nn.Module, conv: Conv, sizes: Sequence[int]) -> None:
    """Filters of several sizes become convolutions side by side."""
    old: Any = model.get_submodule(conv.name)
    counts = {size: len([*run]) for size, run in groupby(sizes)}
    if len(counts) == 1:
        return apply_edits(model, cropping(conv.name, old, sizes[0]))
    same = {
        "inputs": old.in_channels,
        "bias": old.bias is not None,
        "stride": old.stride,
        "dilation": old.dilation,
    }
    factors = [
        Factor(outputs=count, kernel=[size] * conv.dimensions, padding=list(padding_for(old, size)), **same)
        for size, count in counts.items()
    ]
    apply_edits(model, [Branch(module=conv.name, parts=factors)])
    new: Any = model.get_submodule(conv.name)
    for key, whole in old.named_parameters():
        for layer, size, part in zip(
            new.layers, counts, whole.detach().split([*counts.values()]), strict=True
        ):
            layer.get_parameter(key).detach().copy_(centre(part, size) if key == "weight" else part)
