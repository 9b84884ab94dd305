"""The cost of widths, when blocks are skipped and kernels shrink as well."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from thinner.compression.config import CompressionConfig
from thinner.compression.parts import PrunableParts
from thinner.elastic.parts import Conv
from thinner.graph import Group, Op
from thinner.graph.blocks import Block
from thinner.graph.cost.budgets import Charge, Cost
from thinner.strategies.offer import Offer, Sizes, cost_at, slopes

Part: TypeAlias = Block | str
"""A block that may be skipped, or the name of a convolution whose kernel may shrink."""


class Mix(NamedTuple):
    """A convolution's kernel size: one for all its filters, or one for each unit of a group, best first."""

    sizes: Sequence[int]
    group: Group | None = None

    def at(self, widths: Sizes) -> np.ndarray:
        """Those of the filters that stay."""
        return np.array(self.sizes[: widths.get(self.group)])


@dataclass(frozen=True)
class Shape:
    """All of an architecture but its widths."""

    dropped: Sequence[Block] = ()
    kernels: Mapping[Conv, Mix] = field(default_factory=dict)

    def factors(self, widths: Sizes) -> dict[Part, float]:
        """The share of its cost that each changed part keeps."""
        areas: dict[Part, float] = {
            c.name: ((mix.at(widths) / c.sizes[0]) ** c.dimensions).mean() for c, mix in self.kernels.items()
        }
        return {**dict.fromkeys(self.dropped, 0.0), **areas}

    def relaxed(self) -> Self:
        """With one change fewer."""
        if self.kernels:
            return replace(self, kernels=dict([*self.kernels.items()][1:]))
        return replace(self, dropped=self.dropped[1:])


class ShapedOffer(Offer):
    """An offer of widths for one `shape`, which may change any of `parts`."""

    def __init__(self, menu: PrunableParts, cost: Cost, parts: Sequence[Part]) -> None:
        super().__init__(menu, cost)
        self.shape = Shape()
        charges: dict[tuple[Part, ...], list[Charge]] = defaultdict(list)
        for charge in cost.charges:
            charges[tuple(part for part in parts if _pays(part, charge.of))].append(charge)
        self._costs = {payers: copy(cost) for payers in charges}
        for payers, share in self._costs.items():
            share.charges = charges[payers]

    def shaped(self, shape: Shape) -> Self:
        """The same offer for another shape."""
        twin = copy(self)
        twin.shape = shape
        return twin

    def design(self, sizes: Sizes) -> CompressionConfig:
        return replace(super().design(sizes), dropped=tuple(self.shape.dropped))

    def cost(self, sizes: Sizes) -> float:
        return self._total(sizes, self.shape.factors(sizes)) * (1 - 1e-13)

    def smooth(self, widths: Mapping[Group, Tensor], factors: Mapping[Any, Tensor]) -> Tensor:
        """The cost, with its gradient, of widths and of the shares that some parts keep."""
        at = {group: float(width.detach()) for group, width in widths.items()}
        moves = [slope * (widths[g] - widths[g].detach()) for g, slope in self._slopes(at, factors).items()]
        return torch.stack(moves).sum() + self._total(at, factors)

    def _total(self, widths: Mapping[Group, float], factors: Mapping[Any, Any]) -> Any:
        return sum(
            prod(factors.get(p, 1) for p in parts) * cost_at(cost, widths)
            for parts, cost in self._costs.items()
        )

    def _slopes(self, widths: dict[Group, float], factors: Mapping[Any, Tensor]) -> dict[Group, float]:
        found = dict.fromkeys(widths, 0.0)
        for parts, cost in self._costs.items():
            share = prod(float(factors[part].detach()) for part in parts if part in factors)
            for group, slope in slopes(cost, widths).items():
                found[group] += share * slope
        return found


def _pays(part: Part, of: Op | str) -> bool:
    if isinstance(part, Block):
        return part.holds(of)
    return of.module == part if isinstance(of, Op) else of == f"{part}.weight"
