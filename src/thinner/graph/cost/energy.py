"""Energy as a cost: from an analytic model, or from rates that were fitted to a meter."""

from collections.abc import Mapping, Sequence
from math import prod

from thinner.graph import Graph, Op
from thinner.graph.cost.budgets import Charge, Surface, charge
from thinner.graph.cost.counts import Count, count_of, counts, total
from thinner.graph.cost.kernels import Kernel
from thinner.graph.layers import Layer

ACCESS = 200
"""Moving one value to or from main memory takes the energy of so many MACs (Eyeriss, Chen 2016)."""


class Energy:
    """Each product pays for its MACs, and `access` for each value that it reads or writes, weights too.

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
