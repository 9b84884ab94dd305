"""What a strategy is, and one run of it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from math import floor
from pathlib import Path
from typing import ClassVar, TypeAlias

from torch import nn

from thinner.compression.shrinker import Shrunk
from thinner.core.distributed import is_main
from thinner.core.errors import BudgetError
from thinner.core.state import seeded
from thinner.strategies.context import Frozen, Proposal, StrategyContext
from thinner.training.options import Options, TrainingSummary
from thinner.transforms.lowrank import Factorization, LowRank, SpatialSplit

Recover: TypeAlias = Callable[..., TrainingSummary]
"""`recover(model, steps, checkpoint, hooks=())` trains a model in place to copy the original."""


class Strategy(Options):
    """A way to choose sizes for a budget. Its fields are its options."""

    way: ClassVar[str] = "channels"
    forms: ClassVar[tuple[type[Factorization], ...]] = (LowRank, SpatialSplit)
    """If the way is "rank", each layer takes the last of these that suits it."""
    refits: ClassVar[bool] = True
    """Whether the model that is built may be refitted by least squares."""

    def propose(self, context: StrategyContext, share: float) -> Proposal:
        """Sizes on offer that keep at most this share of the cost. The least of them do."""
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


class Search:
    """Runs a strategy for the first share asked of it. Later shares correct that result by a common factor.

    The strategy may spend half of the steps. `workshop(steps, checkpoint)` sets one up. The search has a
    checkpoint of its own beside the job's, until the model is finished.
    """

    def __init__(
        self,
        strategy: Strategy,
        workshop: Callable[..., StrategyContext],
        steps: int,
        checkpoint: Path | None = None,
    ) -> None:
        self.strategy, self.workshop, self.steps = strategy, workshop, steps
        self.checkpoint = Path(f"{checkpoint}.search") if checkpoint else None
        self.spent = 0
        self._found: tuple[StrategyContext, Proposal] | None = None

    def make(self, share: float) -> Shrunk:
        """A model that keeps at most this share of the cost."""
        while True:
            with suppress(Frozen):
                shrunk = self._corrected(share) if self._found else self._searched(share)
                return shrunk if self.strategy.refits else replace(shrunk, pairs=[])
            self._found = None
            self._forget()

    def finish(
        self, recover: Recover, model: nn.Module, steps: int, checkpoint: Path | None
    ) -> TrainingSummary | None:
        """Train what `make` gave, if there are steps left."""
        assert self._found
        summary = self.strategy.retrain(self._found[0], recover, model, steps, checkpoint) if steps else None
        self._forget()
        return summary

    def _forget(self) -> None:
        if self.checkpoint and is_main():
            self.checkpoint.unlink(missing_ok=True)

    def _searched(self, share: float) -> Shrunk:
        context = self.workshop(allowed := (self.steps - self.spent + 1) // 2, self.checkpoint)
        check_reach(context.offer.cost(context.offer.least), share)
        try:
            with seeded(context.shrinker.seed):
                self._found = context, self.strategy.propose(context, share)
        finally:
            self.spent += allowed - context.steps
        if (kept := context.offer.cost(self._found[1].sizes)) > share:
            raise BudgetError(f"{type(self.strategy).__name__} kept {kept:.3f} of the cost, not {share:g}.")
        return context.build(self._found[1])

    def _corrected(self, share: float) -> Shrunk:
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
