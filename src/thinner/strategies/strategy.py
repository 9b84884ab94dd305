"""The base class of the strategies, and one run of a strategy inside `compress`."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import floor
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from thinner.compression.method import BaseStrategy, Recover
from thinner.compression.shrinker import BuiltModel, Shrinker
from thinner.core.distributed import is_main
from thinner.core.errors import BudgetError
from thinner.core.state import seeded
from thinner.strategies.context import Frozen, Proposal, StrategyContext
from thinner.training.labels import Loss
from thinner.training.options import TrainingSummary


class Strategy(BaseStrategy):
    """A way to choose sizes for a budget, in the allocator's place. Its fields are its options.

    A subclass defines `propose`, and sets `way` to "rank" if it chooses ranks rather than widths.

    Example:
        >>> import thinner, torch
        >>> class Uniform(Strategy):
        ...     way = "rank"
        ...
        ...     def propose(self, context, share):
        ...         return Proposal(context.offer.scaled(context.offer.whole, share))
        >>> model, data = nn.Sequential(nn.Linear(32, 32)), [torch.randn(64, 32)]
        >>> result = thinner.compress(model, data, macs=0.5, method=Uniform())
        >>> result.report.parts[0].after
        8
    """

    refits: ClassVar[bool] = True
    """Whether the model that is built may be refitted by least squares."""

    def propose(self, context: StrategyContext, share: float) -> Proposal:
        """Return sizes from `context.offer` that keep at most this share of the cost. `offer.least` does."""
        raise NotImplementedError

    def retrain(
        self,
        context: StrategyContext,
        recover: Recover,
        model: nn.Module,
        steps: int,
        checkpoint: Path | None,
    ) -> TrainingSummary | None:
        """Spend the remaining steps on the model that was built, in place."""
        return recover(model, steps, checkpoint)

    def make_context(self, ways: Collection[str], *arguments: Any) -> StrategyContext:
        """Return the context for `propose`, from the transforms allowed and `StrategyContext`'s arguments."""
        return StrategyContext(*arguments)

    def start_run(
        self,
        ways: Collection[str],
        shrinker: Shrinker,
        data: Iterable[Any],
        loss: Loss | None,
        steps: int,
        checkpoint: Path | None,
    ) -> "ProposalSearch":
        return ProposalSearch(self, partial(self.make_context, ways, shrinker, data, loss), steps, checkpoint)


class ProposalSearch:
    """Runs a strategy for the first share asked of it. Later shares correct that result by a common factor.

    The strategy may spend half of the steps. `make_context(steps, checkpoint)` gives its context. The search
    has a checkpoint of its own beside the job's, until the model is finished.
    """

    def __init__(
        self,
        strategy: Strategy,
        make_context: Callable[..., StrategyContext],
        steps: int,
        checkpoint: Path | None = None,
    ) -> None:
        self.strategy, self.make_context, self.steps = strategy, make_context, steps
        self.checkpoint = Path(f"{checkpoint}.search") if checkpoint else None
        self.spent = 0
        self._found: tuple[StrategyContext, Proposal] | None = None

    def build(self, share: float) -> BuiltModel:
        """Return a model that keeps at most this share of the cost."""
        while True:
            with suppress(Frozen):
                built = self._rescale(share) if self._found else self._search(share)
                return built if self.strategy.refits else built._replace(pairs=[])
            self._found = None
            self._remove_checkpoint()

    def finish(
        self, recover: Recover, model: nn.Module, steps: int, checkpoint: Path | None
    ) -> TrainingSummary | None:
        """Train the model that `build` gave, if there are steps left."""
        assert self._found
        summary = self.strategy.retrain(self._found[0], recover, model, steps, checkpoint) if steps else None
        self._remove_checkpoint()
        return summary

    def _remove_checkpoint(self) -> None:
        if self.checkpoint and is_main():
            self.checkpoint.unlink(missing_ok=True)

    def _search(self, share: float) -> BuiltModel:
        allowed = (self.steps - self.spent + 1) // 2
        context = self.make_context(allowed, self.checkpoint)
        check_reach(context.offer.cost(context.offer.least), share)
        try:
            with seeded(context.shrinker.seed):
                self._found = context, self.strategy.propose(context, share)
        finally:
            self.spent += allowed - context.steps
        if (kept := context.offer.cost(self._found[1].sizes)) > share:
            raise BudgetError(f"{type(self.strategy).__name__} kept {kept:.3f} of the cost, not {share:g}.")
        return context.build(self._found[1])

    def _rescale(self, share: float) -> BuiltModel:
        assert self._found
        context, proposal = self._found
        check_reach(context.offer.cost(context.offer.least), share)
        return context.build(replace(proposal, sizes=context.offer.scaled(proposal.sizes, share)))


def check_reach(least: float, share: float) -> None:
    """Refuse a share of the cost that is below the least that a method can keep."""
    if least > share:
        raise BudgetError(
            f"This method cannot reach {share:.3g} of the cost: its smallest model keeps "
            f"{floor(least * 1000 + 1) / 1000:g}. Ask for less of a saving, or choose another method."
        )
