"""Energy-aware pruning: narrowing first the groups whose channels take the most energy."""

from collections.abc import Sequence
from math import ceil

import torch
from pydantic import Field
from torch import Tensor

from thinner.calibration.taps import Consumer, consumers
from thinner.graph import Group
from thinner.graph.costs import Cost, Energy
from thinner.pruning.units import outlets
from thinner.registry import register
from thinner.strategies.context import Proposal, StrategyContext, magnitudes
from thinner.strategies.offer import Sizes, slopes
from thinner.strategies.strategy import Strategy


@register(
    "energy-aware",
    "strategy",
    paper="Designing Energy-Efficient CNNs using Energy-Aware Pruning, Yang 2017",
    needs=("data",),
)
class EnergyAware(Strategy):
    """Visit the groups by falling energy: cut too much by magnitude, restore what matters most, and refit.

    The paper zeroes single weights until accuracy gives way. Zeros save a dense runtime nothing, so here
    whole channels go, a share of each group in each pass, until the budget is met. Restoring lowers the
    squared error of the next layers' outputs, once for each group, at its final width.
    """

    pace: float = Field(default=0.1, gt=0, lt=1)
    """The share of a group that one visit removes."""
    excess: float = Field(default=0.1, ge=0, le=1)
    """The share of a group that is cut on top, and then restored."""

    def propose(self, context: StrategyContext, share: float) -> Proposal:
        sizes = self._widths(context, share)
        scores = magnitudes(context.graph, sizes, outlets, 1)
        moments = context.shrinker.calibrator.statistics.moments
        for group, readers in consumers(context.graph, moments).items():
            if count := group.width - sizes.get(group, group.width):
                cut = scores[group].argsort(stable=True)[: count + ceil(self.excess * group.width)]
                scores[group][restore(_overlaps(context, readers), cut, count)] = -1
        return Proposal(sizes, scores)

    def _widths(self, context: StrategyContext, share: float) -> Sizes:
        offer, sizes, cost = context.offer, dict(context.offer.whole), context.shrinker.cost
        energy = cost if isinstance(cost, Energy) else Energy(context.graph)
        aims: dict[Group, float] = dict(sizes)
        while True:
            for group in by_energy(energy, sizes):
                aims[group] *= 1 - self.pace
                narrower = sizes | {group: offer.nearest(group, aims[group])}
                if offer.cost(narrower) <= share:
                    return sizes | {group: offer.widest(group, sizes, share) or narrower[group]}
                sizes = narrower


def by_energy(energy: Cost, sizes: Sizes) -> list[Group]:
    """Sort the groups, from the one whose channels take the most energy."""
    each = slopes(energy, sizes)
    return sorted(sizes, key=lambda group: -each[group] * sizes[group])


def restore(overlaps: Tensor, cut: Tensor, count: int) -> Tensor:
    """Return the `count` units that stay cut, once those that lower the error most are back one by one."""
    pairs, out = overlaps[cut][:, cut], torch.ones(len(cut), dtype=torch.bool)
    gains = 2 * pairs.sum(1) - pairs.diagonal()
    for _ in range(len(cut) - count):
        back = gains.masked_fill(~out, -torch.inf).argmax()
        out[back] = False
        gains -= 2 * pairs[back]
    return cut[out]


def _overlaps(context: StrategyContext, readers: Sequence[Consumer]) -> Tensor:
    """Return P, whose sum over the pairs of some units is the squared error that losing them causes next."""
    found = []
    for layer, columns in readers:
        covariance, flat = context.shrinker.calibrator.statistics.moments[layer].inputs, columns.flatten()
        weight = layer.matrix(context.graph.model)[:, flat].to(covariance)
        products = (weight.T @ weight) * covariance[flat][:, flat]
        found.append(products.view(*columns.shape, *columns.shape).sum((1, 3)))
    return torch.stack(found).sum(0).cpu()
