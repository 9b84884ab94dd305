"""The sizes that a strategy may choose from, and what they cost."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from thinner.compression.allocate import Term
from thinner.compression.config import CompressionConfig, Rank
from thinner.compression.parts import PrunableParts
from thinner.compression.space import FINEST, ROUND, SearchSpace, whole_of
from thinner.graph import Group
from thinner.graph.cost.budgets import Cost
from thinner.graph.layers import Layer
from thinner.transforms.lowrank import Factorization

Sizes: TypeAlias = dict[Any, int]
"""A width for each group, or a rank for each layer. A layer at its full rank stays as it is."""


class Offer:
    """Each part's sizes, largest first. A layer takes the last of the menu's forms that suits it."""

    def __init__(self, menu: PrunableParts, cost: Cost) -> None:
        self.space = SearchSpace(menu, cost, FINEST if cost.step == 1 else ROUND)
        self.sizes: dict[Any, np.ndarray] = dict(self.space.widths)
        self.forms: dict[Layer, type[Factorization]] = {}
        terms = {term.own: term for term in self.space.terms()}
        for layer in self.space.ranks:
            form = [form for form in menu.forms if form.suits(layer.window)][-1]
            if layer in terms and (ranks := self._paying(layer, form, terms[layer])):
                self.forms[layer], self.sizes[layer] = (
                    form,
                    np.array([form.full_rank(whole_of(layer)), *ranks]),
                )
        self.whole: Sizes = {part: int(sizes[0]) for part, sizes in self.sizes.items()}
        self.least: Sizes = {part: int(sizes[-1]) for part, sizes in self.sizes.items()}

    def design(self, sizes: Sizes) -> CompressionConfig:
        """What some sizes stand for."""
        cut = {part: size for part, size in sizes.items() if size < self.whole[part]}
        return CompressionConfig(
            {part: size for part, size in cut.items() if part not in self.forms},
            {part: Rank(self.forms[part], size) for part, size in cut.items() if part in self.forms},
        )

    def cost(self, sizes: Sizes) -> float:
        """The share of the original's cost that they keep, less a trace so that an exact hit fits."""
        return self.space.share(self.design(sizes)) * (1 - 1e-13)

    def nearest(self, part: Any, size: float) -> int:
        """The size on offer that is closest."""
        return int(self.sizes[part][abs(self.sizes[part] - size).argmin()])

    def widest(self, part: Any, others: Sizes, share: float) -> int | None:
        """The part's largest size that keeps within a share, with the others as given."""
        return next((int(n) for n in self.sizes[part] if self.cost(others | {part: int(n)}) <= share), None)

    def scaled(self, sizes: Mapping[Any, float], share: float) -> Sizes:
        """All the sizes times the largest common factor within a share, and a step more where that fits."""

        def times(power: float) -> Sizes:
            # Parts of one size are set a hair apart, so that they step one at a time.
            pairs = enumerate(sizes.items())
            return {part: self.nearest(part, size * 2 ** (power - 1e-6 * i)) for i, (part, size) in pairs}

        low, high = -16.0, 16.0
        while high - low > 1e-7:
            middle = (low + high) / 2
            low, high = (middle, high) if self.cost(times(middle)) <= share else (low, middle)
        found = times(low)
        for part, size in found.items():
            wider = int(self.sizes[part][self.sizes[part] > size].min(initial=self.whole[part]))
            found[part] = wider if self.cost(found | {part: wider}) <= share else size
        return found

    def _paying(self, layer: Layer, form: type[Factorization], term: Term) -> list[int]:
        options = self.space.ranks[layer]
        costs = term.cost(dict.fromkeys(term.shared, 0) | {layer: np.arange(len(options))})
        pairs = zip(options, costs, strict=True)
        return [option.rank for option, cost in pairs if option and option.form is form and cost < costs[0]]


def cost_at(cost: Cost, widths: Mapping[Group, float]) -> float:
    """The cost of widths that need not be whole numbers."""
    return sum(float(charge.at(widths)) for charge in cost.charges)


def slopes(cost: Cost, widths: Mapping[Group, float]) -> dict[Group, float]:
    """What one unit of each group costs at these widths."""
    found = dict.fromkeys(widths, 0.0)
    for charge in cost.charges:
        for group in filter(found.__contains__, charge.groups):
            step = -(-cost.step // group.step)
            wide = max(widths[group], min(2 * step, group.width))  # measured times are flat below one step
            high, low = (charge.at({**widths, group: width}) for width in (wide, wide - step))
            found[group] += max(float(high - low), 0.0) / step
    return found
