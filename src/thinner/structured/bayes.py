"""Structured pruning methods that put a Gaussian gate on each channel."""

from math import inf, log

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer

from thinner.registry import register
from thinner.stochastic import gaussian_kl, reparam
from thinner.structured.channels import CandidateUnits
from thinner.structured.method import NEEDS, PruningHook
from thinner.structured.penalty import Penalty, PenaltyHook, adam

_FIRST_STD, _LEAST_STD = 0.1, 1e-4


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


def information(mean: Tensor, std: Tensor) -> Tensor:
    """Compute the penalty of `vib` for each gate."""
    return (mean / std).square().log1p()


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
        return information(mean, std)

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
