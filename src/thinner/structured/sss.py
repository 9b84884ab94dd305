"""Sparse Structure Selection, which learns a factor for each channel under an L1 penalty."""

from torch.optim import Optimizer

from thinner.optim import APG
from thinner.optim.optimizers import SSS_PAPER
from thinner.registry import register
from thinner.structured.channels import CandidateUnits
from thinner.structured.method import NEEDS, PruningHook
from thinner.structured.penalty import Penalty, ProximalHook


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
