"""Centripetal SGD, which makes filters equal so that all but one of them can be removed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from pydantic import Field
from sklearn.cluster import AgglomerativeClustering
from torch import Tensor

from thinner.core.batches import Batch
from thinner.core.distributed import broadcast
from thinner.graph import Group, Member
from thinner.pruning.units import filters, unit_rows
from thinner.registry import register
from thinner.strategies import Proposal
from thinner.structured.channels import CandidateUnits, Slices
from thinner.structured.clusters import SliceClusters, first_with_label
from thinner.structured.method import NEEDS, PruningHook, Structured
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

    def hook(self, channels: CandidateUnits) -> PruningHook:
        return _Centripetal(self, channels)


class _Centripetal(PruningHook):
    saved = ("leaders",)
    method: Centripetal

    def setup(self, run: Run) -> None:
        super().setup(run)
        channels = self.channels
        sizes = channels.offer.scaled({group: group.width for group in channels.groups}, channels.share)
        leaders = [start + self._cluster(group, sizes[group]) for group, start in channels.starts.items()]
        self.leaders = broadcast(torch.cat(leaders)).to(channels.device)
        self._arrange()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._arrange()

    @torch.no_grad()
    def after_backward(self) -> None:
        for clusters in self.producers:
            clusters.share_gradient()
            weight = clusters.tensor
            if self.method.strength and weight.grad is not None:
                weight.grad.add_(weight - clusters.means(weight), alpha=self.method.strength)

    def after_step(self) -> None:
        if self.method.strength is None:
            self._pull(self.ramp_steps)
        elif self.run.step >= self.ramp_steps:
            self._pull(self.faded_step)

    def proposal(self, batches: Sequence[Batch]) -> Proposal:
        proposal = super().proposal([])
        weights = dict(self.tensors)
        for parts, merge in (
            (self._producing, SliceClusters.means),
            (self.channels.consumer_slices(), SliceClusters.sums),
        ):
            for slices in parts:
                weights[slices.tensor] = merge(self._clusters(slices), weights[slices.tensor])
        return replace(proposal, weights=weights)

    def _cluster(self, group: Group, count: int) -> Tensor:
        """Cluster a group's filters, and return each unit's leader: the first unit of its cluster."""
        rows = unit_rows(filters(self.channels.graph, group), self.tensors).cpu()
        return first_with_label(torch.as_tensor(AgglomerativeClustering(count).fit_predict(rows.numpy())))

    def _arrange(self) -> None:
        self.removed = self.leaders != torch.arange(self.channels.count).to(self.leaders)
        self._producing = self.channels.slices(self._producing_members)
        self.producers = list(map(self._clusters, self._producing))

    def _producing_members(self, group: Group) -> list[Member]:
        members = [member for member in group.members if member.role != "consumes"]
        return [member for member in members if self.tensors[member.tensor].is_floating_point()]

    def _clusters(self, slices: Slices) -> SliceClusters:
        """Cluster the positions of an axis, so that a unit's k-th position follows its leader's k-th."""
        order = slices.units.argsort(stable=True)
        units = slices.units[order]
        leaders = torch.cat([self.leaders, units.new_tensor([self.channels.count])])[units]
        within_unit = torch.arange(len(units)).to(units) - torch.searchsorted(units, units)
        moved = torch.searchsorted(units, leaders) + within_unit
        return SliceClusters(self.tensors[slices.tensor], slices.axis, order.scatter(0, order, order[moved]))

    def _pull(self, last_step: int) -> None:
        for clusters in self.producers:
            clusters.pull(1 / max(last_step - self.run.step + 1, 1))
