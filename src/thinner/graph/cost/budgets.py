"""What a budget is spent on, as a function of widths. Every figure is a share of the original's."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple, Protocol, TypeAlias

from thinner.graph import Graph, Group, Op
from thinner.graph.cost.counts import Count, Resource, Widths, counts, total
from thinner.graph.cost.kernels import Kernel
from thinner.graph.layers import Layer

Surface: TypeAlias = Callable[[Any, Any], Any]
"""A kernel's cost for some numbers of inputs and outputs. Arrays broadcast."""


class Charge(NamedTuple):
    """The cost of one op, or of one parameter."""

    of: Op | str
    groups: Sequence[Group]
    at: Callable[[Widths], Any]


class Cost(Protocol):
    """MACs, parameters, time or the like."""

    charges: Sequence[Charge]
    """All that the model costs."""
    step: int
    """Widths are worth cutting only in multiples of this."""

    def surface(self, layer: Layer, kernel: Kernel, inputs: int, outputs: int) -> Surface:
        """The cost of one run of a factor of `layer` that has at most so many inputs and outputs."""
        ...


class Counted:
    """The mean of the shares of some resources."""

    step = 1

    def __init__(self, graph: Graph, *resources: Resource) -> None:
        found = {resource: counts(graph, resource) or [Count("", 1, ())] for resource in resources}
        self.weights = {resource: 1 / (total(parts, {}) * len(found)) for resource, parts in found.items()}
        self.charges: Sequence[Charge] = [
            charge(count, self.weights[resource]) for resource, parts in found.items() for count in parts
        ]

    def surface(self, layer: Layer, kernel: Kernel, inputs: int, outputs: int) -> Surface:
        each = self.weights.get("params", 0) / len(layer.ops) + self.weights.get("macs", 0) * prod(
            kernel.made
        )
        each *= prod(kernel.window.kernel)
        return lambda n, m: each * m * (1 if kernel.depthwise else n)


def charge(count: Count, rate: float) -> Charge:
    """A charge in proportion to a count."""
    return Charge(count.of, count.groups, lambda widths: rate * count(widths))
