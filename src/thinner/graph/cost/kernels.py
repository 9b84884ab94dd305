"""Products and convolutions apart from their widths, which is how their cost is looked up."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from thinner.graph import Axis, Graph, Op
from thinner.graph.layers import Window, read_product


class Stage(NamedTuple):
    """One layer in the row that stands in for a factorized one."""

    window: Window
    inputs: int
    outputs: int
    depthwise: bool = False

    @property
    def weights(self) -> int:
        """The size of its weight."""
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
