"""The methods that penalise the norms of groups of weights."""

from pathlib import Path

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer

from thinner.core.distributed import broadcast
from thinner.graph import Group, Member
from thinner.optim import ISTA, owl_threshold
from thinner.registry import register
from thinner.strategies import StrategyContext
from thinner.strategies.strategy import Recover
from thinner.structured.channels import Channels, held
from thinner.structured.clusters import Clusters, Tied, exemplars
from thinner.structured.method import NEEDS, Pruning
from thinner.structured.penalty import Penalty, Proximal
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

    def hook(self, channels: Channels) -> Pruning:
        return _GroupLasso(self, channels)


class _GroupLasso(Proximal):
    method: SSL

    def find_scales(self) -> Scales:
        graph = self.channels.graph
        normed = (op.inputs[0] for op in graph.traces[0].ops if op.name.endswith("_norm"))
        normalised = {group for x in normed for axis in graph.axes[x] for group in graph.groups_on(axis)}

        def members(group: Group) -> list[Member]:
            with_filters = self.method.filters and group not in normalised
            return group.with_role("consumes") + group.with_role("produces") * with_filters

        return Norms(self.channels, self.model, self.channels.slices(members))

    def build_optimizer(self) -> Optimizer:
        return ISTA([self.values], 0)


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

    def hook(self, channels: Channels) -> Pruning:
        return _Ordered(self, channels)

    def retrain(
        self,
        context: StrategyContext,
        recover: Recover,
        model: nn.Module,
        steps: int,
        checkpoint: Path | None,
    ) -> TrainingSummary:
        """The refit has moved the tied slices apart, so they are clustered again."""
        outlets = (member for group in context.offer.whole for member in group.with_role("consumes"))
        for name, axis in dict.fromkeys((member.tensor, member.axis) for member in outlets):
            weight = model.get_parameter(name)
            everything = torch.ones(weight.shape[axis], dtype=torch.bool)
            Clusters(weight, axis, broadcast(exemplars(weight, axis, everything, self.preference))).pull(1)
        return recover(model, steps, checkpoint, hooks=[Tied()])


class _Ordered(Proximal):
    saved = (*Proximal.saved, "leaders")
    method: GrOWL

    def find_scales(self) -> Scales:
        self.outlets, self.leaders = self.channels.outlets(), list[Tensor]()
        self._clusters: list[Clusters] = []
        return Norms(self.channels, self.model, self.outlets)

    def build_optimizer(self) -> Optimizer:
        return ISTA([self.values], 0, prox=self._prox)

    def pool(self, spread: Tensor) -> Tensor:
        """The operator needs one step size for all the norms that it orders."""
        return self.channels.by_group(spread, "mean")

    @torch.no_grad()
    def after_step(self) -> None:
        super().after_step()
        if self.gone is not None:
            self._tie()

    def _prox(self, norms: Tensor, thresholds: Tensor) -> Tensor:
        shrunk, widths = norms.to("cpu", copy=True), self.channels.widths
        for part, at in zip(shrunk.split(widths), thresholds.cpu().split(widths), strict=True):
            if count := int((pressed := at > 0).sum()):
                lead = 1 - torch.arange(len(part) - count, len(part)) / (self.method.leading * len(part))
                part[pressed] = owl_threshold(part[pressed], at.max() * (1 + self.method.extra * lead.relu()))
        return shrunk.to(norms)

    def _tie(self) -> None:
        parts = list(held(self.outlets, self.tensors))
        if not self.leaders:
            kept = torch.cat([~self.choose(), self.choose().new_ones(1)])
            self.leaders = broadcast(
                [exemplars(w, at.axis, kept[at.units], self.method.preference) for at, w in parts]
            )
        if not self._clusters:
            self._clusters = [
                Clusters(w, at.axis, leaders) for (at, w), leaders in zip(parts, self.leaders, strict=True)
            ]
        for clusters in self._clusters:
            clusters.pull(1)
