"""Centripetal SGD."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from pydantic import Field
from sklearn.cluster import AgglomerativeClustering
from torch import Tensor

from thinner.core.batches import Batch
from thinner.core.distributed import broadcast
from thinner.graph import Group
from thinner.pruning.units import filters, unit_rows
from thinner.registry import register
from thinner.strategies import Proposal
from thinner.structured.channels import Channels, Slices
from thinner.structured.clusters import Clusters
from thinner.structured.method import NEEDS, Pruning, Structured
from thinner.training import Run


@register(
    "c-sgd",
    "structured",
    paper="Centripetal SGD for Pruning Very Deep Convolutional Networks with Complicated Structure, "
    "Ding 2019",
    needs=NEEDS,
)
class Centripetal(Structured):
    """Train each cluster of filters until they are equal; keep one, and sum the slices that read them.

    A filter's gradient becomes its cluster's mean plus strength x its gap to the cluster's mean, and
    so for its bias and BatchNorm. All widths shrink by one factor. Clusters come from Ward's method, a greedy
    form of the paper's k-means that always gives the number asked for.
    """

    strength: float | None = Field(default=None, ge=0)
    """By default, the gaps are closed in equal parts over the ramp instead, under any optimizer. With a
    strength, that is done after the ramp to what is left of them."""

    def hook(self, channels: Channels) -> Pruning:
        return _Centripetal(self, channels)


class _Centripetal(Pruning):
    saved = ("leaders",)
    method: Centripetal

    def setup(self, run: Run) -> None:
        super().setup(run)
        channels = self.channels
        sizes = channels.offer.scaled(
            dict(zip(channels.groups, channels.widths, strict=True)), channels.share
        )
        found = torch.cat(
            [start + self._cluster(group, sizes[group]) for group, start in channels.starts.items()]
        )
        self.leaders = broadcast(found).to(channels.device)
        self._arrange()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._arrange()

    @torch.no_grad()
    def after_backward(self) -> None:
        for clusters in self.makers:
            clusters.share_gradient()
            if self.method.strength and (weight := clusters.tensor).grad is not None:
                weight.grad.add_(weight - clusters.means(weight), alpha=self.method.strength)

    def after_step(self) -> None:
        if self.method.strength is None:
            self._pull(self.ramp_steps)
        elif self.run.step >= self.ramp_steps:
            self._pull(self.faded_step)

    def proposal(self, batches: Sequence[Batch]) -> Proposal:
        proposal = super().proposal([])
        weights = dict(self.tensors)
        for parts, merge in ((self._making, Clusters.means), (self.channels.outlets(), Clusters.sums)):
            for slices in parts:
                weights[slices.tensor] = merge(self._clusters(slices), weights[slices.tensor])
        return replace(proposal, weights=weights)

    def _cluster(self, group: Group, count: int) -> Tensor:
        """Each unit's leader."""
        rows = unit_rows(filters(self.channels.graph, group), self.tensors).cpu()
        labels, own = (
            torch.as_tensor(AgglomerativeClustering(count).fit_predict(rows.numpy())),
            torch.arange(group.width),
        )
        return own.scatter_reduce(0, labels, own, "amin", include_self=False)[labels]

    def _arrange(self) -> None:
        self.gone = self.leaders != torch.arange(self.channels.count).to(self.leaders)
        self._making = self.channels.slices(
            lambda group: (
                m
                for m in group.members
                if m.role != "consumes" and self.tensors[m.tensor].is_floating_point()
            )
        )
        self.makers = list(map(self._clusters, self._making))

    def _clusters(self, slices: Slices) -> Clusters:
        """The k-th position of a unit follows the k-th of its leader."""
        order = slices.units.argsort(stable=True)
        units = slices.units[order]
        leaders = torch.cat([self.leaders, units.new_tensor([self.channels.count])])[units]
        moved = (
            torch.arange(len(units)).to(units)
            - torch.searchsorted(units, units)
            + torch.searchsorted(units, leaders)
        )
        return Clusters(self.tensors[slices.tensor], slices.axis, order.scatter(0, order, order[moved]))

    def _pull(self, last_step: int) -> None:
        for clusters in self.makers:
            clusters.pull(1 / max(last_step - self.run.step + 1, 1))
