"""Methods that penalise a factor on each channel: a learnt gate, BatchNorm's gamma, or a Gaussian gate."""

from math import inf, log, prod

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer

from thinner.graph import Op
from thinner.optim import APG
from thinner.optim.proximal import SSS_PAPER
from thinner.registry import register
from thinner.stochastic import gaussian_kl, reparam
from thinner.structured.channels import CandidateUnits, with_tensors
from thinner.structured.method import NEEDS, PruningHook
from thinner.structured.penalty import Penalty, PenaltyHook, ProximalHook, adam
from thinner.structured.scales import Factors, closing_norms

_FIRST_STD, _LEAST_STD = 0.1, 1e-4


@register("sss", "structured", paper=SSS_PAPER, needs=NEEDS)
class SSS(Penalty):
    """Multiply each unit by a factor, train the factors by `apg` under an L1 penalty, and remove the zeros.

    A unit is a channel, a head or a group of a convolution; whole residual branches have no factor. The
    factor sits where the unit is read, so it needs no BatchNorm. The weights are left to the run's optimizer,
    which in the paper is `nag`. By default the penalty is weighted by cost, steered to the budget, and lifted
    from the units that will stay.
    """

    def hook(self, channels: CandidateUnits) -> PruningHook:
        return _Selection(self, channels)


class _Selection(ProximalHook):
    momentum = 0.9

    def build_optimizer(self) -> Optimizer:
        return APG([self.values], 0, momentum=self.momentum, nonnegative=True)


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

    def apply_penalty(self, gradient: Tensor, penalties: Tensor, gradient_size: Tensor) -> None:
        gradient += penalties * self.values.sign()


class _BnIsta(_OnGammas, ProximalHook):
    def weigh(self) -> Tensor:
        channels = self.channels
        slices = channels.slices(lambda group: group.with_role("produces") + group.with_role("consumes"))
        ones = ((part, torch.ones_like(weight)) for part, weight in with_tensors(slices, self.tensors))
        weights = channels.totals(ones)
        maps = [sum(map(_area, self.norms.get(group, ()))) for group in channels.groups]
        memory = (weights + torch.tensor(maps).to(weights)[channels.owners]) / self.units.bincount()
        return (memory / memory.median())[self.units] ** self.method.cost_power


def _area(norm: Op) -> int:
    return prod(norm.inputs[0].shape[2:])


@register(
    "vib",
    "structured",
    paper="Compressing Neural Networks using the Variational Information Bottleneck, Dai 2018",
    needs=NEEDS,
)
class VIB(Penalty):
    """Multiply each unit by mu + sigma x noise, drawn for each example, and add ln(1 + mu^2 / sigma^2).

    The units of least mu^2 / sigma^2 go. Passes without gradients use mu, as do all passes after the ramp.
    Each layer that reads a unit draws its own noise: once for the batch, if the layer is no dense module.
    Sigma is capped at 0.3, or in a short run units would die by drowning the rest in noise. By default the
    penalty is weighted by cost, steered to the budget, and lifted from the units that will stay.
    """

    def hook(self, channels: CandidateUnits) -> PruningHook:
        return _Bottleneck(self, channels)


@register(
    "variational",
    "structured",
    paper="Variational Convolutional Neural Network Pruning, Zhao 2019",
    needs=NEEDS,
)
class Variational(Penalty):
    """Draw each unit's saliency from N(mu, sigma^2), and add its KL divergence from N(0, prior_std^2).

    The units of least mu^2 + sigma^2 go. The paper's saliency scales BatchNorm's output, shift included. Here
    it sits where the unit is read, which under ReLU is the same and needs no BatchNorm. The prior's variance
    is fixed, where the paper ties it to sigma. The rule follows descriptions of the paper, not its text. By
    default the penalty is weighted by cost, steered to the budget, and lifted from the units that will stay.
    """

    prior_std: float = Field(default=0.1, gt=0)

    def hook(self, channels: CandidateUnits) -> PruningHook:
        return _Saliency(self, channels)


class _GaussianGates(PenaltyHook):
    saved = (*PenaltyHook.saved, "log_std")
    floor, most_std = 0.1, inf

    def penalty(self, mean: Tensor, std: Tensor) -> Tensor:
        """Compute the penalty for each gate."""
        raise NotImplementedError

    def build_optimizer(self) -> Optimizer:
        self.log_std = nn.Parameter(torch.full_like(self.values, log(_FIRST_STD)))
        return adam(self.values, self.log_std)

    def draw(self, at: Tensor, examples: int) -> Tensor:
        if self.removed is not None or not torch.is_grad_enabled():
            return super().draw(at, examples)
        return reparam(self.values[at].expand(examples, -1), self.log_std[at].exp())

    def apply_penalty(self, gradient: Tensor, penalties: Tensor, gradient_size: Tensor) -> None:
        self.log_std.clamp_(log(_LEAST_STD), log(self.most_std))
        with torch.enable_grad():
            (penalties * self.penalty(self.values, self.log_std.exp())).sum().backward()


class _Bottleneck(_GaussianGates):
    per_example, most_std = True, 0.3

    def penalty(self, mean: Tensor, std: Tensor) -> Tensor:
        return (mean / std).square().log1p()

    def magnitudes(self) -> Tensor:
        """Return the signal's share of the gate's power, which ranks as mu^2 / sigma^2 does."""
        return self.values.square() / self._power()

    def slopes(self) -> Tensor:
        return 2 * self.values.abs() / self._power()

    def _power(self) -> Tensor:
        return self.values.square() + (2 * self.log_std).exp()


class _Saliency(_GaussianGates):
    method: Variational

    def penalty(self, mean: Tensor, std: Tensor) -> Tensor:
        return gaussian_kl(mean, std, self.method.prior_std)

    def magnitudes(self) -> Tensor:
        return self.values.hypot(self.log_std.exp())

    def slopes(self) -> Tensor:
        return self.values.abs() / self.method.prior_std**2
