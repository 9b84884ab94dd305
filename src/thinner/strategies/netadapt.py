"""NetAdapt: narrowing one group in each round, with a short training run for each attempt."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import torch
from pydantic import Field

from thinner.core.progress import track
from thinner.pruning.units import filters
from thinner.registry import register
from thinner.strategies.context import Proposal, StrategyContext, magnitudes, with_zeros
from thinner.strategies.offer import Offer, Sizes
from thinner.strategies.strategy import Strategy
from thinner.transforms.config import SlicedModel

_HALVINGS = 10


@register(
    "netadapt",
    "strategy",
    paper="NetAdapt: Platform-Aware Neural Network Adaptation for Mobile Applications, Yang 2018",
    needs=("data", "steps"),
)
class NetAdapt(Strategy):
    """In each round, try taking a little of the cost from each group alone, and keep the best attempt.

    An attempt has the widest count that saves enough, keeps the filters of largest L2 norm, and is tuned
    briefly. The attempts share the search's steps evenly, so with fewer steps than attempts none is tuned.
    A round that no single group can pay for asks for half as much.
    """

    rounds: int | None = Field(default=None, ge=1)
    """The rounds over which the saving is planned. By default one for each group, and at least 8."""
    decay: float = Field(default=0.96, gt=0, le=1)
    """Each round asks for this share of what the last one did."""

    def propose(self, context: StrategyContext, share: float) -> Proposal:
        offer, rounds = context.offer, self.rounds or max(8, len(context.offer.whole))
        first = (1 - share) / sum(self.decay**turn for turn in range(rounds))
        tuning = context.steps // (rounds * len(offer.whole))
        current = Proposal(offer.whole, magnitudes(context.graph, offer.whole, filters, 2))
        for turn in track(count(), "Adapting", rounds):
            cost = offer.cost(current.sizes)
            if cost <= share:
                break
            saving = min(first * self.decay**turn, cost - share)
            options = (list(attempts(offer, current.sizes, saving / 2**k)) for k in range(_HALVINGS))
            narrowed = next(filter(None, options), None)
            if not narrowed:  # measured times can be flat
                return replace(current, sizes=offer.scaled(current.sizes, share))
            current = best_of(context, current, narrowed, tuning, turn)
        return current


def attempts(offer: Offer, sizes: Sizes, saving: float) -> Iterator[Sizes]:
    """Yield, for each group that can save so much alone, the sizes with its widest count that does."""
    limit = offer.cost(sizes) - saving
    for group in sizes:
        width = offer.widest(group, sizes, limit)
        if width and width < sizes[group]:
            yield sizes | {group: width}


def best_of(
    context: StrategyContext, current: Proposal, narrowed: list[Sizes], tuning: int, turn: int
) -> Proposal:
    """Return the attempt with the least error after its tuning."""

    def attempt(sizes: Sizes) -> tuple[float, Sizes, SlicedModel]:
        sliced = context.slice(Proposal(sizes, current.scores, current.weights))
        context.train(sliced.model, tuning, turn=turn)
        return context.error(sliced.model), sizes, sliced

    _, sizes, sliced = min(map(attempt, narrowed), key=lambda found: found[0])
    weights = with_zeros(sliced.model, sliced.cut)
    scores = magnitudes(context.graph, sizes, filters, 2, weights)
    for group, gone in sliced.cut.removed.items():
        scores[group][torch.as_tensor(gone)] = -1
    return Proposal(sizes, scores, weights)
