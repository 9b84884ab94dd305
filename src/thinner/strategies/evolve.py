"""A search over the groups' widths by any evolution strategy."""

from typing import Literal

import numpy as np
from pydantic import Field

from thinner.compression.method import STRATEGY_FOR_KIND
from thinner.core.progress import track
from thinner.evolution.base import Array, Evolution, evolution_of
from thinner.strategies.context import Proposal, StrategyContext, least_damage_first
from thinner.strategies.strategy import Strategy


class Evolve(Strategy):
    """Evolve the groups' widths. A point holds a log factor on each, and a common factor meets the budget.

    So every trial is on budget. It is cut, repaired by least squares and evaluated by its error, untrained.
    """

    method: str | type[Evolution] = "cma-es"
    trials: int = Field(default=100, ge=1)
    population: int = Field(default=10, ge=4)
    sigma: float = Field(default=0.25, gt=0)
    """The first spread, in doublings of a width."""
    start: Literal["allocated", "uniform"] = "allocated"
    """The first trial: the widths of least predicted damage, or one share of every group."""

    def model_post_init(self, _: object) -> None:
        evolution_of(self.method)([0.0], population=self.population)  # refuses before any long work

    def propose(self, context: StrategyContext, share: float) -> Proposal:
        offer, scores = context.offer, least_damage_first(context.shrinker)
        errors: dict[tuple[int, ...], float] = {}
        first = offer.whole if self.start == "uniform" else context.shrinker.choose(share)["channels"]
        widths = np.array([first.get(group, group.width) for group in offer.whole])

        def fitness(point: Array) -> float:
            sizes = offer.scaled(dict(zip(offer.whole, widths * 2**point, strict=True)), share)
            key = tuple(sizes.values())
            if key not in errors:
                errors[key] = context.error(context.build(Proposal(sizes, scores)).model)
            return -errors[key]

        search = evolution_of(self.method)(
            0.0 * widths, self.sigma, bounds=(-4, 4), seed=context.shrinker.seed, population=self.population
        )
        fitness(search.mean)
        for done in track(range(1, self.trials, self.population), "Evolving"):
            points = search.ask()
            values = [fitness(point) for point in points[: self.trials - done]]
            if len(values) == len(points):
                search.tell(points, values)
        return Proposal(dict(zip(offer.whole, min(errors, key=errors.__getitem__), strict=True)), scores)


STRATEGY_FOR_KIND.add("evolution", Evolve)
