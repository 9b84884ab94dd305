"""The sizes that a strategy may choose from, and what they cost."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from math import ceil
from typing import Any, Self, TypeAlias, cast

import numpy as np

from thinner.compression.parts import PrunableParts
from thinner.compression.space import COARSE, FINE, SearchSpace
from thinner.graph import Group
from thinner.graph.costs import Charge, Cost
from thinner.graph.layers import Layer
from thinner.transforms.config import CompressionConfig
from thinner.transforms.lowrank import Factorization, LowRankFactorization, Rank, stage_of

Sizes: TypeAlias = dict[Any, int]
"""A width for each group, or a rank for each layer. A layer at its full rank stays as it is."""


class Offer:
    """The search space as strategies see it: a list of sizes for each group or layer, largest first.

    A layer takes the last of the forms that suits it, at the ranks that cost less than the whole layer.
    """

    def __init__(self, parts: PrunableParts, cost: Cost) -> None:
        self.space = SearchSpace(parts, cost, FINE if cost.step == 1 else COARSE)
        self.fixed = CompressionConfig()
        """The changes that go with any sizes, such as removed blocks."""
        self.sizes: dict[Any, np.ndarray] = {g: v.options for g, v in self.space.offered("channels").items()}
        self.forms: dict[Layer, type[Factorization]] = {}
        for layer, variable in self.space.offered("rank").items():
            form = cast(LowRankFactorization, variable.transform).forms_of(layer)[-1]
            costs = self.space.option_costs(variable)
            cheaper = [option for option, c in zip(variable.options, costs, strict=True) if c < costs[0]]
            if ranks := [option.rank for option in cheaper if option.form is form]:
                self.forms[layer] = form
                self.sizes[layer] = np.array([form.full_rank(stage_of(layer)), *ranks])
        self.whole: Sizes = {part: int(sizes[0]) for part, sizes in self.sizes.items()}
        self.least: Sizes = {part: int(sizes[-1]) for part, sizes in self.sizes.items()}

    def with_fixed(self, fixed: CompressionConfig) -> Self:
        """Return the same offer for a model that has these other changes as well."""
        changed = copy(self)
        changed.fixed = fixed
        return changed

    def config(self, sizes: Sizes) -> CompressionConfig:
        """Return the config that some sizes stand for."""
        smaller = {part: size for part, size in sizes.items() if size < self.whole[part]}
        widths = {part: size for part, size in smaller.items() if part not in self.forms}
        ranks = {part: Rank(self.forms[part], size) for part, size in smaller.items() if part in self.forms}
        return CompressionConfig({**self.fixed.options, "channels": widths, "rank": ranks})

    def cost(self, sizes: Sizes) -> float:
        """Return the share of the cost that the sizes keep, rounded down so that an exact hit fits."""
        return self.space.share(self.config(sizes)) * (1 - 1e-13)

    def nearest(self, part: Any, size: float) -> int:
        """Return the size on offer that is closest."""
        return int(self.sizes[part][abs(self.sizes[part] - size).argmin()])

    def floors(self, least: float, share: float) -> Sizes:
        """Return the widths nearest to `least` of each group's, or the smallest if those exceed a share."""
        floors = {group: self.nearest(group, least * group.width) for group in self.whole}
        return floors if self.cost(floors) <= share else self.least

    def widest(self, part: Any, others: Sizes, share: float) -> int | None:
        """Return the part's largest size that keeps within a share, with the others as given."""
        return next((int(n) for n in self.sizes[part] if self.cost(others | {part: int(n)}) <= share), None)

    def scaled(self, sizes: Mapping[Any, float], share: float) -> Sizes:
        """Multiply all the sizes by the largest factor within a share, and add a step where that fits."""

        def times(power: float) -> Sizes:
            # Parts of equal size get slightly different factors, so that they step one at a time.
            pairs = enumerate(sizes.items())
            return {part: self.nearest(part, size * 2 ** (power - 1e-6 * i)) for i, (part, size) in pairs}

        found = times(largest(lambda power: self.cost(times(power)) <= share, -16.0, 16.0, 1e-7))
        for part, size in found.items():
            wider = int(self.sizes[part][self.sizes[part] > size].min(initial=self.whole[part]))
            found[part] = wider if self.cost(found | {part: wider}) <= share else size
        return found


def largest(fits: Callable[[float], bool], low: float, high: float, tolerance: float) -> float:
    """Find by bisection the largest number between `low` and `high` that fits, or else return `low`."""
    while high - low > tolerance:
        middle = (low + high) / 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def cost_at(cost: Cost, widths: Mapping[Group, float]) -> float:
    """Return the cost of widths that need not be whole numbers."""
    return sum(float(charge.at(widths)) for charge in cost.charges)


def slopes(
    cost: Cost, widths: Mapping[Group, float], charges: Iterable[Charge] | None = None
) -> dict[Group, float]:
    """Return what one unit of each group costs at these widths, in all the cost's charges or in some."""
    found = dict.fromkeys(widths, 0.0)
    for charge in cost.charges if charges is None else charges:
        for group in (group for group in charge.groups if group in found):
            step = ceil(cost.step / group.step)
            wide = max(widths[group], min(2 * step, group.width))  # measured times are flat below one step
            high, low = (charge.at({**widths, group: width}) for width in (wide, wide - step))
            found[group] += max(float(high - low), 0.0) / step
    return found
