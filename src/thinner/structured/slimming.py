"""Structured pruning methods that penalise BatchNorm's gamma."""

from math import prod

import torch
from pydantic import Field
from torch import Tensor
from torch.optim import Optimizer

from thinner.graph import Op
from thinner.optim import ISTA
from thinner.registry import register
from thinner.structured.channels import CandidateUnits, with_tensors
from thinner.structured.method import NEEDS, PruningHook
from thinner.structured.penalty import Penalty, PenaltyHook, ProximalHook, adam
from thinner.structured.scales import Factors, closing_norms


@register(
    "slimming",
    "structured",
    paper="Learning Efficient Convolutional Networks through Network Slimming, Liu 2017",
    needs=NEEDS,
)
class Slimming(Penalty):
    """Add strength x sign(gamma) to the gradient of BatchNorm's gamma, and cut by one threshold on |gamma|.

    A unit with several gammas goes by the largest, and one that some path takes past every BatchNorm gets a
    gate instead. The gammas are stepped by an Adam of their own. What a removed channel still gave is folded
    into its readers. By default the penalty is weighted by cost, steered to the budget, and lifted from the
    units that will stay.
    """

    def hook(self, channels: CandidateUnits) -> PruningHook:
        return _Slimming(self, channels)


@register(
    "bn-ista",
    "structured",
    paper="Rethinking the Smaller-Norm-Less-Informative Assumption in Channel Pruning of Convolution Layers, "
    "Ye 2018",
    needs=NEEDS,
)
class BnIsta(Penalty):
    """Train BatchNorm's gamma by `ista`, and fold the constants of the channels that die into their readers.

    A channel's penalty goes by its memory: the weights that make it, those that read it, and its map. Units
    without a BatchNorm get a gate. The paper rescales gamma and the next weights, which amounts to a longer
    step for gamma; here gamma takes that step, and the model needs no rescaling. By default the penalty is
    steered to the budget and lifted from the units that will stay, in place of the paper's advice on tuning
    it.
    """

    cost_power: float = Field(default=1, ge=0, le=2)
    """Here a channel's cost is its memory, and the paper's power is 1."""

    def hook(self, channels: CandidateUnits) -> PruningHook:
        return _BnIsta(self, channels)


class _OnGammas(PenaltyHook):
    scales: Factors

    def find_scales(self) -> Factors:
        self.norms, self.may_gain_bias = closing_norms(self.channels, self.model)
        self.channels.reserve(sum(len(layer.outputs) for layer in self.may_gain_bias))
        return Factors(self.channels, self.model, self.norms)


class _Slimming(_OnGammas):
    floor = 0.1

    def build_optimizer(self) -> Optimizer:
        return adam(self.values)

    def apply_penalty(self, gradient: Tensor, penalties: Tensor, gradient_size: Tensor) -> None:
        gradient += penalties * self.values.sign()


class _BnIsta(_OnGammas, ProximalHook):
    def build_optimizer(self) -> Optimizer:
        return ISTA([self.values], 0)

    def weigh(self) -> Tensor:
        channels = self.channels
        slices = channels.slices(lambda group: group.with_role("produces") + group.with_role("consumes"))
        weights = channels.totals(
            (part, torch.ones_like(w)) for part, w in with_tensors(slices, self.tensors)
        )
        maps = [sum(map(_area, self.norms.get(group, ()))) for group in channels.groups]
        memory = (weights + torch.tensor(maps).to(weights)[channels.owners]) / self.units.bincount()
        return (memory / memory.median())[self.units] ** self.method.cost_power


def _area(norm: Op) -> int:
    return prod(norm.inputs[0].shape[2:])
