"""Structured pruning by group lasso: methods that penalise the norms of groups of weights."""

from pathlib import Path

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer

from thinner.compression.method import Recover
from thinner.core.distributed import broadcast
from thinner.graph import Group, Member
from thinner.optim import ISTA, owl_threshold
from thinner.registry import register
from thinner.strategies import StrategyContext
from thinner.structured.channels import CandidateUnits, with_tensors
from thinner.structured.clusters import SliceClusters, Tied, exemplars
from thinner.structured.method import NEEDS, PruningHook
from thinner.structured.penalty import Penalty, ProximalHook
from thinner.structured.scales import Norms, Scales
from thinner.training import TrainingSummary


@register(
    "ssl", "structured", paper="Learning Structured Sparsity in Deep Neural Networks, Wen 2016", needs=NEEDS
)
class SSL(Penalty):
    """Group lasso: add the L2 norm of each unit's filters and of the input channels that read it.

    The penalty is applied by its proximal step, where the paper adds its gradient and zeroes small weights,
    and each norm takes a gradient step of its own, so that it can reach zero in a short run. A unit's filters
    and channels form one group. Filters under a norm are left out, as their size means nothing. For the
    paper's shapes and whole layers, give `ista` the operator `group_threshold`; here they have no penalty. By
    default the penalty is weighted by cost, steered to the budget, and lifted from the units that will stay.
    """

    filters: bool = True
    """Whether filters are penalised, besides input channels."""

    def hook(self, channels: CandidateUnits) -> PruningHook:
        return _GroupLasso(self, channels)


class _GroupLasso(ProximalHook):
    method: SSL

    def find_scales(self) -> Scales:
        graph = self.channels.graph
        normed = (op.inputs[0] for op in graph.traces[0].ops if op.name.endswith("_norm"))
        normalised = {group for x in normed for axis in graph.axes[x] for group in graph.groups_on(axis)}

        def members(group: Group) -> list[Member]:
            if self.method.filters and group not in normalised:
                return group.with_role("consumes") + group.with_role("produces")
            return group.with_role("consumes")

        return Norms(self.channels, self.model, self.channels.slices(members))


@register(
    "growl",
    "structured",
    paper="Learning to Share: Simultaneous Parameter Tying and Sparsification in Deep Learning, Zhang 2018",
    needs=NEEDS,
)
class GrOWL(Penalty):
    """Penalise the norms of a layer's inputs, the largest most; remove zeros, and tie those that are alike.

    The i-th largest of n norms weighs 1 + extra [1 - i / (leading n)]+. When the ramp ends, each layer's
    input slices are clustered by affinity propagation on w_i.w_j / max(|w_i|, |w_j|)^2, set to their
    cluster's mean and trained on as one. Equal slices are saved once. The budget is met by removal alone, and
    a short run leaves few slices alike. As in `ssl`, the norms take steps of their own, and the penalty is
    steered.
    """

    leading: float = Field(default=0.5, gt=0, le=1)
    extra: float = Field(default=0.2, ge=0)
    preference: float = Field(default=0.6, ge=-1, le=1)
    """The similarity of a slice to itself in the clustering. A lower one gives fewer clusters."""

    def hook(self, channels: CandidateUnits) -> PruningHook:
        return _Ordered(self, channels)

    def retrain(
        self,
        context: StrategyContext,
        recover: Recover,
        model: nn.Module,
        steps: int,
        checkpoint: Path | None,
    ) -> TrainingSummary:
        """Cluster the slices again, since the refit has moved them apart, and recover with them tied."""
        axes = (member for group in context.offer.whole for member in group.with_role("consumes"))
        for name, axis in dict.fromkeys((member.tensor, member.axis) for member in axes):
            weight = model.get_parameter(name)
            everything = torch.ones(weight.shape[axis], dtype=torch.bool)
            leaders = broadcast(exemplars(weight, axis, everything, self.preference))
            SliceClusters(weight, axis, leaders).pull(1)
        return recover(model, steps, checkpoint, hooks=[Tied()])


class _Ordered(ProximalHook):
    saved = (*ProximalHook.saved, "leaders")
    method: GrOWL

    def find_scales(self) -> Scales:
        self.consumer_slices, self.leaders = self.channels.consumer_slices(), list[Tensor]()
        self._clusters: list[SliceClusters] = []
        return Norms(self.channels, self.model, self.consumer_slices)

    def build_optimizer(self) -> Optimizer:
        return ISTA([self.values], 0, prox=self._prox)

    def pool(self, gradient_size: Tensor) -> Tensor:
        """Average over each group, since the operator needs one step size for the norms that it orders."""
        return self.channels.by_group(gradient_size, "mean")

    @torch.no_grad()
    def after_step(self) -> None:
        super().after_step()
        if self.removed is not None:
            self._tie()

    def _prox(self, norms: Tensor, thresholds: Tensor) -> Tensor:
        shrunk, widths = norms.to("cpu", copy=True), self.channels.widths
        for part, at in zip(shrunk.split(widths), thresholds.cpu().split(widths), strict=True):
            penalised = at > 0
            if count := int(penalised.sum()):
                lead = 1 - torch.arange(len(part) - count, len(part)) / (self.method.leading * len(part))
                falling = at.max() * (1 + self.method.extra * lead.relu())
                part[penalised] = owl_threshold(part[penalised], falling)
        return shrunk.to(norms)

    def _tie(self) -> None:
        parts = list(with_tensors(self.consumer_slices, self.tensors))
        if not self.leaders:
            kept = torch.cat([~self.choose(), self.choose().new_ones(1)])
            found = [exemplars(w, at.axis, kept[at.units], self.method.preference) for at, w in parts]
            self.leaders = broadcast(found)
        if not self._clusters:
            for (at, weight), leaders in zip(parts, self.leaders, strict=True):
                self._clusters.append(SliceClusters(weight, at.axis, leaders))
        for clusters in self._clusters:
            clusters.pull(1)
