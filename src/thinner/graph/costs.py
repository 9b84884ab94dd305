"""What a model costs in parameters, MACs or energy, as a function of the widths of its groups.

A `Count` is a number of them. A `Cost`, which a budget can limit, is a share of the original's. A `Kernel`
is a product or a convolution apart from its widths, which is how its cost is looked up.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from torch import nn

from thinner.core.batches import Batch
from thinner.graph import Axis, Graph, Group, Op, Trace, record
from thinner.graph.coupling import Coupling
from thinner.graph.layers import Layer, Window, read_product

Resource: TypeAlias = Literal["macs", "params"]
Widths: TypeAlias = Mapping[Any, Any]
"""The units kept in some groups. An array in place of a number gives an array of counts."""
Surface: TypeAlias = Callable[[Any, Any], Any]
"""A kernel's cost for some numbers of inputs and outputs. Arrays broadcast."""
ACCESS = 200
"""Moving one value to or from main memory takes the energy of so many MACs (Eyeriss, Chen 2016)."""
CALL, MACS_PER_VALUE = 2000, 16
"""An op without a measured kernel is weighed in values written: its own, 2000 a call, and one for 16 MACs."""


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
    return sum(count(widths) for count in parts)


def count_of(graph: Graph, of: Op | str, factor: float, axes: Iterable[Axis]) -> Count:
    """Return the count that is a factor times the lengths of some axes."""
    lengths = [Length.of(graph, axis) for axis in axes]
    constant = prod(length.full for length in lengths if not length.slopes)
    return Count(of, factor * constant, tuple(length for length in lengths if length.slopes))


def count_macs(model: nn.Module, example: Batch) -> int:
    """Count the multiply-accumulates of products, convolutions, attention and recurrent layers in one run."""
    return sum(macs_by_op(model, record(model, example)).values())


def macs_by_op(model: nn.Module, trace: Trace) -> dict[Op, int]:
    """Return the multiply-accumulates of each op in a run."""
    facts = Coupling(model, [trace], ()).facts
    return {op: sum(factor * prod(map(len, axes)) for factor, axes in facts[op].macs) for op in facts}


class Work(NamedTuple):
    """What some ops do, where their time is not measured: their calls, MACs and values written."""

    calls: float = 0
    macs: float = 0
    values: float = 0

    @property
    def size(self) -> float:
        """All of it in one figure: the values that could be written in the same time."""
        return self.values + CALL * self.calls + self.macs / MACS_PER_VALUE


class Stage(NamedTuple):
    """One layer in the row that stands in for a factorized one."""

    window: Window
    inputs: int
    outputs: int
    depthwise: bool = False

    @property
    def weights(self) -> int:
        return (1 if self.depthwise else self.inputs) * self.outputs * prod(self.window.kernel)


class Kernel(NamedTuple):
    """A window, and the shape without channels that it slides over: (batch, *sides), or (rows,)."""

    window: Window
    places: tuple[int, ...]
    depthwise: bool = False

    @classmethod
    def on(cls, window: Window, shape: Sequence[int], depthwise: bool = False) -> "Kernel":
        """Return the kernel for an input of this shape."""
        return cls(window, (shape[0], *shape[2:]) if window.kernel else (prod(shape[:-1]),), depthwise)

    @property
    def made(self) -> tuple[int, ...]:
        """The places of its output."""
        spans = zip(self.places[1:], *self.window, strict=True)
        sides = ((size + 2 * pad - gap * (k - 1) - 1) // step + 1 for size, k, step, pad, gap in spans)
        return self.places[0], *sides

    def shape(self, channels: int) -> tuple[int, ...]:
        """Return the shape of its input."""
        return self.places[0], channels, *self.places[1:]

    def __str__(self) -> str:
        numbers = ("x".join(map(str, part)) for part in (*self.window, self.places) if part)
        return " ".join(["depthwise" if self.depthwise else "dense", *numbers])


def kernels_along(stages: Sequence[Stage], places: tuple[int, ...]) -> Iterator[Kernel]:
    """Yield the kernel of each stage in a row."""
    for stage in stages:
        kernel = Kernel(stage.window, places, stage.depthwise)
        yield kernel
        places = kernel.made


def kernel_of(graph: Graph, op: Op) -> tuple[Kernel, Axis, Axis] | None:
    """Return the kernel, inputs and outputs of an op that applies a dense or depthwise weight."""
    if not (product := read_product(op)):
        return None
    x, window = product.x, product.window
    channels = 1 if window.kernel else -1
    inputs, outputs = graph.axes[x][channels], graph.axes[op.outputs[0]][channels]
    if product.groups > 1 and not product.groups == len(inputs) == len(outputs):
        return None
    return Kernel.on(window, x.shape, product.groups > 1), inputs, outputs


class Charge(NamedTuple):
    """The cost of one op, or of one parameter."""

    of: Op | str
    groups: Sequence[Group]
    at: Callable[[Widths], Any]


class Cost(Protocol):
    """A resource that the model uses, such as MACs, parameters or time."""

    step: int
    """Widths are worth cutting only in multiples of this."""

    @property
    def charges(self) -> Sequence[Charge]:
        """The parts that add up to the model's whole cost."""

    def surface(self, layer: Layer, kernel: Kernel, inputs: int, outputs: int) -> Surface:
        """Return the cost of one run of a factor of `layer` that has at most so many inputs and outputs."""

    def price(self, work: Work) -> float:
        """Return the cost of ops that a transform adds."""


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

    def price(self, work: Work) -> float:
        return self.weights.get("macs", 0) * work.macs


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

    def price(self, work: Work) -> float:
        return (work.macs + self.access * work.values) / (self.unit or 1)
