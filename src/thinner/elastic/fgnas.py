"""Fine-grained architecture search: learning a kernel size, or removal, for every channel."""

from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.weights import device_of, named_tensors
from thinner.elastic.context import ElasticContext, ElasticStrategy, Gated, Gates, gate_optimizer
from thinner.elastic.supernet import harmless
from thinner.graph import Group
from thinner.graph.edits.substitutions import replaceable
from thinner.graph.layers import find_layers
from thinner.registry import register
from thinner.strategies import Proposal
from thinner.strategies.context import least_damage_first
from thinner.training import Hook, Run, Terms
from thinner.transforms.config import CompressionConfig
from thinner.transforms.kernel_size import Conv, KernelSizes

_RAMP = 0.6
"""The budget comes down over this share of the run."""


@register(
    "fgnas", "strategy", paper="Fine-Grained Neural Architecture Search, Kim 2019", needs=("data", "steps")
)
class FGNAS(ElasticStrategy):
    """Give each channel a binary gate for each operation that could make it, and penalise the gates' cost.

    A gate is a step going forward and a sigmoid going back. A channel is the mean of its live operations, and
    is pruned if it has none. Here a convolution's operations are its odd kernel sizes down to 1, which share
    its weights, and a layer whose channels end with several sizes becomes convolutions side by side. Channels
    that several layers make have one operation, as have all under a budget of time or energy. The penalty's
    weight is `strength` times the excess over the budget. The paper also searches norms and activations. This
    follows its outline, and has not been compared with its formulas.
    """

    other_ways = ("kernels",)

    strength: float = Field(default=100.0, gt=0)

    def search(self, context: ElasticContext, share: float) -> Proposal:
        model = context.trainable_copy()
        hook = Operations(context, model, share, self.strength)
        context.learn(model, hook)
        return hook.proposal()


class Operations(Hook):
    """The gates on `model`, a copy of the original. Each unit has a row of them, widest kernel first."""

    def __init__(self, context: ElasticContext, model: nn.Module, share: float, strength: float) -> None:
        self.context, self.model, self.share, self.strength = context, model, share, strength
        self.convs, scores = _sole_makers(context), least_damage_first(context.shrinker)
        self.logits: dict[Group, nn.Parameter] = {}
        for group in context.offer.whole:
            operations = len(self.convs[group].sizes) if group in self.convs else 1
            start = torch.full((group.width, operations), -0.1)
            start[:, 0] = 0.2 + 2 * scores[group].argsort(stable=True).argsort() / group.width
            self.logits[group] = nn.Parameter(start.to(device_of(model)))

    def setup(self, run: Run) -> None:
        self.run, self._gated = run, Gated(self.context.graph, self.model, self.context.norms, self.current)
        self.optimizer = gate_optimizer(self.logits.values(), run.steps)

    def finish(self) -> None:
        self._gated.detach()

    def state_dict(self) -> dict[str, Any]:
        return {group.name: logits.detach() for group, logits in self.logits.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for group, logits in self.logits.items():
            logits.data.copy_(state[group.name])

    def __repr__(self) -> str:
        return f"FGNAS(strength={self.strength}) to {self.share}"

    def loss(self, batch: Batch, output: Any, terms: Terms) -> Terms:
        resource, budget = self.resource(), 1 - (1 - self.share) * min(1, self.run.progress / _RAMP)
        penalty = self.strength * (resource.detach() - budget).clamp(min=0) * resource
        return terms | {"resource": penalty.to(device_of(self.model))}

    def current(self) -> tuple[Gates, dict[str, Tensor]]:
        """Return which units live, and the weights that give the mean of each one's operations."""
        gates, weights = {group: binary(logits) for group, logits in self.logits.items()}, {}
        for group, conv in self.convs.items():
            name = f"{conv.name}.weight"
            weight, gate = self.model.get_parameter(name), gates[group]
            # A dead channel keeps its cheapest operation, so that its gates see what it would be worth.
            gate = gate + F.pad((gate.detach().sum(1, keepdim=True) == 0).float(), (len(conv.sizes) - 1, 0))
            shares = (gate / gate.sum(1, keepdim=True)).to(weight).view(*gate.shape, *[1] * (weight.ndim - 1))
            weights[name] = (shares * torch.stack([folded(weight, size) for size in conv.sizes], 1)).sum(1)
        return {group: widest(gate).sum(1) for group, gate in gates.items()}, weights

    def resource(self) -> Tensor:
        """Return the cost of the live channels, each at its widest live kernel."""
        counts = {group: widest(binary(logits)).sum(0).cpu() for group, logits in self.logits.items()}
        areas = {}
        for group, conv in self.convs.items():
            area = (torch.tensor(conv.sizes) / conv.sizes[0]) ** conv.dimensions
            areas[conv] = (counts[group] * area).sum() / counts[group].sum().clamp(min=1)
        return self.context.smooth_cost({group: count.sum() for group, count in counts.items()}, areas)

    @torch.no_grad()
    def proposal(self) -> Proposal:
        """Propose the live operations, brought to the budget by dropping or reviving channels."""
        scores = {group: logits.amax(1).cpu() for group, logits in self.logits.items()}
        kernels = {}
        for group, conv in self.convs.items():
            is_live = self.logits[group].cpu() > 0
            is_live[:, -1] = True
            sizes = (is_live * torch.tensor(conv.sizes)).amax(1)[scores[group].argsort(stable=True).flip(0)]
            kernels[conv] = KernelSizes(tuple(sizes.tolist()), group)
        widths = {group: int((score > 0).sum()) for group, score in scores.items()}
        weights = named_tensors(self.model) | self.current()[1]
        fixed = CompressionConfig({"kernels": kernels})
        return self.context.proposal(fixed, widths, scores, weights, self.share)


def binary(logits: Tensor) -> Tensor:
    """Return 1 where the logits are positive and else 0, with the gradient of the sigmoid."""
    soft = logits.sigmoid()
    return (logits > 0) + (soft - soft.detach())


def widest(gates: Tensor) -> Tensor:
    """Return each row with only its first open gate."""
    closed, found = torch.ones_like(gates[:, 0]), []
    for gate in gates.unbind(1):
        found.append(closed * gate)
        closed = closed * (1 - gate)
    return torch.stack(found, 1)


def folded(weight: Tensor, size: int) -> Tensor:
    """Add each tap outside a kernel's middle to the nearest one inside, so that sums stay."""
    margin = (weight.shape[-1] - size) // 2
    if not margin:
        return weight
    for dim in range(2, weight.ndim):
        runs = weight.tensor_split([*range(margin + 1, margin + size)], dim)
        weight = torch.stack([run.sum(dim) for run in runs], dim)
    return F.pad(weight, [margin] * 2 * (weight.ndim - 2))


def _sole_makers(context: ElasticContext) -> dict[Group, Conv]:
    """Return the dense convolutions that make one group alone, whose units may be reordered."""
    graph, convs, found = context.graph, {conv.name: conv for conv in context.convs(1)}, {}
    for layer in replaceable(graph, [layer for layer in find_layers(graph) if layer.name in convs]):
        for group in graph.groups_on(layer.outputs):
            is_sole_maker = group.width == len(layer.outputs) and len(group.with_role("produces")) == 1
            if is_sole_maker and group in context.offer.whole:
                found[group] = convs[layer.name]
    reversals = {group: torch.arange(group.width).flip(0) for group in found}
    return {group: found[group] for group in harmless(graph, reversals)}
