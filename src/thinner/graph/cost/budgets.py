"""The costs that a budget can limit, as functions of the widths. Each figure is a share of the original's."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple, Protocol, TypeAlias

from thinner.graph import Graph, Group, Op
from thinner.graph.cost.counts import Count, Resource, Widths, count_of, counts, total
from thinner.graph.cost.kernels import Kernel
from thinner.graph.layers import Layer

Surface: TypeAlias = Callable[[Any, Any], Any]
"""A kernel's cost for some numbers of inputs and outputs. Arrays broadcast."""
ACCESS = 200
"""Moving one value to or from main memory takes the energy of so many MACs (Eyeriss, Chen 2016)."""


class Charge(NamedTuple):
    """The cost of one op, or of one parameter."""

    of: Op | str
    groups: Sequence[Group]
    at: Callable[[Widths], Any]


class Cost(Protocol):
    """A resource that the model uses, such as MACs, parameters or time."""

    charges: Sequence[Charge]
    """The parts that add up to the model's whole cost."""
    step: int
    """Widths are worth cutting only in multiples of this."""

    def surface(self, layer: Layer, kernel: Kernel, inputs: int, outputs: int) -> Surface:
        """Return the cost of one run of a factor of `layer` that has at most so many inputs and outputs."""
        ...


class Counted:
    """A cost that is counted, not measured: MACs, parameters, or the mean of their shares."""

    step = 1

    def __init__(self, graph: Graph, *resources: Resource) -> None:
        found = {resource: counts(graph, resource) or [Count("", 1, ())] for resource in resources}
        self.weights = {resource: 1 / (total(parts, {}) * len(found)) for resource, parts in found.items()}
        self.charges: Sequence[Charge] = [
            charge(count, self.weights[resource]) for resource, parts in found.items() for count in parts
        ]

    def surface(self, layer: Layer, kernel: Kernel, inputs: int, outputs: int) -> Surface:
        stored = self.weights.get("params", 0) / len(layer.ops)
        each = (stored + self.weights.get("macs", 0) * prod(kernel.made)) * prod(kernel.window.kernel)
        return lambda n, m: each * m * (1 if kernel.depthwise else n)


def charge(count: Count, rate: float) -> Charge:
    """Return a charge in proportion to a count."""
    return Charge(count.of, count.groups, lambda widths: rate * count(widths))


class Energy:
    """Energy as a cost: a product pays for its MACs, and `access` for each value that it reads or writes.

    Other ops are taken to be fused into the products. `rates` scales the MACs of some ops, and `idle` is
    spent whatever the widths.
    """

    step = 1

    def __init__(
        self, graph: Graph, access: float = ACCESS, rates: Mapping[Op, float] | None = None, idle: float = 0.0
    ) -> None:
        products = [op for op in graph.traces[0].ops if graph.facts[op].macs]
        self.access, self.rates = access, dict.fromkeys(products, 1.0) | dict(rates or {})
        parts = [
            Count("", idle, ()),
            *(Count(c.of, c.factor * self.rates[c.of], c.lengths) for c in counts(graph, "macs")),  # type: ignore[index]
            *(
                count_of(graph, op, access, graph.axes[value])
                for op in products
                for value in (*op.inputs, *op.outputs)
                if value.ndim > 1
            ),
        ]
        self.unit = total(parts, {})
        parts = parts if self.unit else [Count("", 1, ())]
        self.charges: Sequence[Charge] = [charge(count, 1 / (self.unit or 1)) for count in parts]

    def surface(self, layer: Layer, kernel: Kernel, inputs: int, outputs: int) -> Surface:
        rate = sum(self.rates[op] for op in layer.ops) / len(layer.ops)
        read, made = prod(kernel.places), prod(kernel.made)
        pair = prod(kernel.window.kernel) * (rate * made + self.access)
        return lambda n, m: (
            (pair * m * (1 if kernel.depthwise else n) + self.access * (read * n + made * m)) / self.unit
        )
