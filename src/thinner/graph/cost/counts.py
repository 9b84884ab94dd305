"""Parameters and MACs as functions of the widths of the groups."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, Literal, TypeAlias

from torch import nn

from thinner.core.batches import Batch
from thinner.graph import Axis, Graph, Group, Op, record
from thinner.graph.coupling import Coupling

Resource: TypeAlias = Literal["macs", "params"]
Widths: TypeAlias = Mapping[Any, Any]
"""The units kept in some groups. An array in place of a number gives an array of counts."""


@dataclass(frozen=True)
class Length:
    """The length of an axis as a function of the widths. Each unit of a group adds that group's slope."""

    full: int
    slopes: dict[Group, float]

    @classmethod
    def of(cls, graph: Graph, axis: Axis) -> "Length":
        """Read an axis's length and slopes off the graph."""
        return cls(len(axis), {group: k for group, k in graph.groups_on(axis).items() if not group.frozen})

    def __call__(self, widths: Widths) -> Any:
        return self.full - sum(k * (g.width - widths[g]) for g, k in self.slopes.items() if g in widths)


@dataclass(frozen=True)
class Count:
    """A product of lengths: the MACs of one op, or the size of one parameter."""

    of: Op | str
    factor: float
    lengths: tuple[Length, ...]

    @property
    def groups(self) -> list[Group]:
        """The groups on which it depends."""
        return list(dict.fromkeys(group for length in self.lengths for group in length.slopes))

    def __call__(self, widths: Widths) -> Any:
        return self.factor * prod(length(widths) for length in self.lengths)


def counts(graph: Graph, resource: Resource) -> list[Count]:
    """Return the parts of the model's parameters, or of its MACs on the example."""
    if resource == "params":
        return [count_of(graph, name, 1, graph.tensors[name]) for name, _ in graph.model.named_parameters()]
    return [count_of(graph, op, *term) for op in graph.traces[0].ops for term in graph.facts[op].macs]


def total(parts: Iterable[Count], widths: Widths) -> float:
    """Return the sum of some counts."""
    return sum(count(widths) for count in parts)


def count_of(graph: Graph, of: Op | str, factor: float, axes: Iterable[Axis]) -> Count:
    """Return the count that is a factor times the lengths of some axes."""
    lengths = [Length.of(graph, axis) for axis in axes]
    constant = prod(length.full for length in lengths if not length.slopes)
    return Count(of, factor * constant, tuple(length for length in lengths if length.slopes))


def count_macs(model: nn.Module, example: Batch) -> int:
    """Count the multiply-accumulates of products, convolutions, attention and recurrent layers in one run."""
    facts = Coupling(model, [record(model, example)], ()).facts.values()
    return sum(factor * prod(map(len, axes)) for fact in facts for factor, axes in fact.macs)
