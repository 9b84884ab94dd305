"""Net2WiderNet: the morphism that adds channels and keeps the function."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from torch import nn

from thinner.core.batches import Batch
from thinner.graph import Graph, Group, Growth
from thinner.graph.edits import cut_safely
from thinner.morphism.base import Morphism, MorphSite
from thinner.registry import register

NET2NET = "Net2Net: Accelerating Learning via Knowledge Transfer, Chen 2016"


@register("net2wider", "morphism", paper=NET2NET)
class Net2Wider(Morphism):
    """Copy random units, with their biases and norms, and divide their outgoing weights among the copies.

    A unit is copied wherever its group reaches: through residual sums, concatenations, depthwise layers and
    attention heads. Channels over which a LayerNorm or the like takes a statistic keep it only if all are
    copied equally often, so they grow by the whole part of `factor`.

    Unlike the paper, no unit is copied again before all have been. Its noise, without which copies would
    train alike for ever, is here in how each weight is divided, and so changes nothing. `noise=0` divides
    evenly.
    """

    factor: float = Field(default=1.5, gt=1, le=4)
    noise: float = Field(default=0.5, ge=0, le=1)
    shims: bool = True

    def sites(self, graph: Graph) -> list[MorphSite]:
        return [MorphSite.of_group(group, self._refusal(graph, group)) for group in graph.groups]

    def apply(self, graph: Graph, sites: Sequence[MorphSite], batches: Sequence[Batch] = ()) -> nn.Module:
        counts, seed = {site.part: self._counts(site.part) for site in sites}, np.random.randint(2**31)

        def growth() -> Growth:
            return Growth(graph, {g: times for g, times in counts.items() if not g.frozen}, self.noise, seed)

        wide, _ = cut_safely(graph, growth, shims=self.shims)
        for site in sites:
            site.refusal = str(site.part.frozen or "")
        return wide

    def _refusal(self, graph: Graph, group: Group) -> str:
        if not group.exact and self.factor < 2:
            return "a norm takes a statistic over these channels, which only a factor of 2, 3 or 4 keeps"
        for op, sink in group.sinks:
            facts = graph.facts[op]
            if not sink.statistic and (not facts.macs or all(s.value.from_input for s in facts.sinks)):
                return f"{op.name} in {op.module!r} sums over these channels, and has no weight to divide"
        return ""

    def _counts(self, group: Group) -> NDArray[np.int64]:
        """Draw how often each unit occurs in the wider group."""
        wanted = max(round(group.width * self.factor), group.width + 1)
        times, further = divmod(wanted, group.width) if group.exact else (int(self.factor), 0)
        return times + (np.random.permutation(group.width) < further)
