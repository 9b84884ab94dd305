"""Widening and deepening with depthwise separable convolutions."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field
from torch import nn

from thinner.core.batches import Batch
from thinner.graph import Graph
from thinner.graph.layers import read_product
from thinner.morphism.base import Morphism, MorphSite
from thinner.morphism.deeper import NEURO_CELL, Net2Deeper
from thinner.morphism.wider import Net2Wider
from thinner.registry import register


@register("separable-morph", "morphism", paper=NEURO_CELL)
class SeparableMorph(Morphism):
    """Deepen by a Dirac depthwise and an identity pointwise layer, or widen what a depthwise layer reads.

    In widening, the depthwise kernels are copied with their channels, and only the weights of the pointwise
    layer after them are divided. `net2wider` does the same where it meets such a pair.
    """

    how: Literal["deepen", "widen"] = "deepen"
    factor: float = Field(default=1.5, gt=1, le=4)
    kernel: Literal[3, 5, 7] = 3

    @property
    def operator(self) -> Morphism:
        """The plain morphism that does the work."""
        if self.how == "widen":
            return Net2Wider(factor=self.factor)
        return Net2Deeper(separable=True, kernel=self.kernel)

    def sites(self, graph: Graph) -> list[MorphSite]:
        sites = self.operator.sites(graph)
        if self.how == "widen":
            products = filter(None, map(read_product, graph.traces[0].ops))
            inputs = (graph.axes[p.x][1] for p in products if 1 < p.groups == p.x.shape[1])
            read = {group for axis in inputs for group in graph.groups_on(axis)}
            for site in sites:
                site.refusal = site.refusal or ("" if site.part in read else "no depthwise layer reads them")
        return sites

    def apply(self, graph: Graph, sites: Sequence[MorphSite], batches: Sequence[Batch] = ()) -> nn.Module:
        return self.operator.apply(graph, sites, batches)
