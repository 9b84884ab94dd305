"""The width multiplier: the same share of every group, which is the baseline for choosing widths."""

from thinner.pruning.units import filters
from thinner.registry import register
from thinner.strategies.context import Proposal, StrategyContext, magnitudes
from thinner.strategies.strategy import Strategy


@register("width-mult", "strategy", paper="MobileNets, Howard 2017", needs=("data",))
class WidthMultiplier(Strategy):
    """Scale all hidden widths by one factor, the largest within the budget.

    The paper trains the thinner network from scratch. Here it inherits the filters of largest L1 norm.
    """

    def propose(self, context: StrategyContext, share: float) -> Proposal:
        whole = context.offer.whole
        return Proposal(context.offer.scaled(whole, share), magnitudes(context.graph, whole, filters, 1))
