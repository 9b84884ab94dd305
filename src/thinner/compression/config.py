"""A choice of sizes, before any model is built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from thinner.graph import Group
from thinner.graph.blocks import Block
from thinner.graph.layers import Layer
from thinner.transforms.lowrank import Factorization


class Rank(NamedTuple):
    """A way to factorize a layer."""

    form: type[Factorization]
    rank: int


@dataclass(frozen=True)
class CompressionConfig:
    """What is not named stays as it is."""

    widths: Mapping[Group, int] = field(default_factory=dict)
    ranks: Mapping[Layer, Rank] = field(default_factory=dict)
    dropped: Sequence[Block] = ()
    damage: Mapping[Any, float] = field(default_factory=dict, compare=False)
    """What is predicted for each of those groups, layers and blocks, if anything."""

    @property
    def total_damage(self) -> float:
        """The damage of all the changes."""
        return sum(self.damage.values())

    def drops(self, name: str) -> bool:
        """Whether a module or a tensor goes with a block."""
        return any(block.holds(name) for block in self.dropped)
