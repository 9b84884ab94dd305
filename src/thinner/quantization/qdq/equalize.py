"""Evening out the channels of the tensors that layers read, so that one range suits them all.

A channel is divided by a factor where it is made, and the weights that read it are multiplied by the same.
Between two layers that is free, as in cross-layer equalization (Nagel et al., 2019). Past an activation such
as SiLU it takes a multiplication, as in SmoothQuant (Xiao et al., 2023).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

import torch
from torch import Tensor

from thinner.quantization.qdq.clips import ceiling_of
from thinner.quantization.qdq.graph import Feed, Node, OnnxGraph
from thinner.quantization.qdq.layers import Layer, find_layers

_HOMOGENEOUS = ("Relu", "LeakyRelu", "PRelu", "Identity")
_SPATIAL = ("MaxPool", "AveragePool", "GlobalAveragePool", "Resize")
_NORMS = {"LayerNormalization": -1, "BatchNormalization": 1}
_SHARES = (0.3, 0.5, 0.7, 0.85)
"""The shares of the evening out that may go to the activations. The rest spares the weights."""
_QUIETEST = 0.05
"""This share of the median peak is added to each channel's, as a quiet one may be louder on other data."""
_STEPS, _WEIGHT_STEPS = 255, 200
"""The steps across a tensor's peak and across a weight's. Error feedback makes the weights' seem finer."""
_WORTH_A_PASS = 2.0
"""A multiplication that costs a pass over the tensor must lower the rounding's error by this factor."""
_UNEVEN = 32
"""Samples are uneven if the largest peak is this many times that of a tenth of them."""


@dataclass
class Extremes:
    """How large the values of a layer's input are."""

    channels: Tensor
    """Each channel's largest magnitude."""
    power: Tensor
    """Each channel's mean square."""
    samples: list[Tensor]
    """For each feed, each sample's largest magnitude."""

    @property
    def is_uneven(self) -> bool:
        """Whether one range would leave the smaller samples only a few steps."""
        peaks = torch.cat(self.samples)
        peaks = peaks[peaks > 0]
        return len(peaks) > 0 and bool(peaks.max() > _UNEVEN * peaks.sort().values[len(peaks) // 10])


def measure_extremes(graph: OnnxGraph, feeds: Sequence[Feed]) -> dict[str, Extremes]:
    """Run the graph, and measure the input of each layer that has weights."""
    axes = {layer.inputs[0]: layer.axis for layer in find_layers(graph).values() if layer.weight_name}
    found: dict[str, Extremes] = {}

    def watch(name: str, x: Tensor) -> None:
        if name in axes and x.numel():
            x = x.reshape(len(x) if x.ndim > 1 else 1, -1, x.shape[-1]) if axes[name] < 0 else x.flatten(2).mT
            peaks = torch.maximum(x.amax(1), -x.amin(1)).nan_to_num(0, 0, 0)
            power = x[:4].square().mean((0, 1)).nan_to_num(0, 0, 0) / len(feeds)
            old = found.get(name) or Extremes(peaks[0], 0 * power, [])
            channels = torch.maximum(old.channels, peaks.amax(0))
            found[name] = Extremes(channels, old.power + power, [*old.samples, peaks.amax(1)])

    for feed in feeds:
        graph.run(feed, watch)
    return found


@dataclass
class _Group:
    """Tensors whose channels can only be rescaled together."""

    axis: int
    tensors: list[str]
    sources: list[str] = field(default_factory=list)
    """The tensors from which the others follow."""
    readers: list[Layer] = field(default_factory=list)
    is_closed: bool = True
    """Whether nothing reads them but layers that can make up for a factor."""


class Equalizer:
    """Rescales a graph's channels in place. With `free_multiplies`, a multiplication takes no time."""

    def __init__(self, graph: OnnxGraph, extremes: dict[str, Extremes], *, free_multiplies: bool) -> None:
        self.graph, self.free_multiplies, self.layers = graph, free_multiplies, find_layers(graph)
        self.extremes = {layer: extremes.get(layer.inputs[0]) for layer in self.layers.values()}
        self.multiplies: dict[str, list[str]] = {}
        """For the output of each multiplication that was added, the nodes that make up for it."""

    def run(self) -> None:
        """Rescale every group that gains by it, and give the other linear layers an input of their own."""
        done: set[Layer] = set()
        for layer in self.layers.values():
            if layer in done or not layer.weight_name:
                continue
            group = self._group_at(layer)
            if group.is_closed and self._rescale(group):
                done.update(group.readers)
            elif layer.kind == "linear":
                done.update(self._branch_off(layer.inputs[0]))

    def _rescale(self, group: _Group) -> bool:
        """Rescale a group at its sources, unless that takes a multiplication that is too dear."""
        unfolded = [name for name in group.sources if not self._can_fold(name, group.axis)]
        is_free = self.free_multiplies and all(name in self.graph.producers for name in unfolded)
        if unfolded and not (is_free and len(group.sources) == 1):
            return False
        ceiling = min((ceiling_of(self.graph, name) for name in unfolded), default=inf)
        if (factors := self._best_factors(group.readers, 1.1, ceiling)) is not None:
            for name in group.sources:
                if name in unfolded:
                    self._multiply(name, self.graph.readers[name], 1 / factors, group.axis, group.readers)
                else:
                    self._fold(self.graph.producers[name], 1 / factors)
            for layer in group.readers:
                layer.scale_inputs(factors)
        return True

    def _branch_off(self, name: str) -> list[Layer]:
        """Part a tensor's linear readers from the rest, so that a residual stream is never rounded."""
        nodes = [node for node in self.graph.readers[name] if node.op == "Linear" and node in self.layers]
        readers = [self.layers[node] for node in nodes]
        least_gain = 1.1 if self.free_multiplies else _WORTH_A_PASS
        factors = self._best_factors(readers, least_gain) if all(r.can_change for r in readers) else None
        if factors is not None:
            self._multiply(name, nodes, 1 / factors, -1, readers)
            for layer in readers:
                layer.scale_inputs(factors)
        elif len(nodes) < len(self.graph.readers[name]):
            self._insert(Node("Identity", [name], [f"{name}.branch"]), nodes)
        return readers

    def _group_at(self, first: Layer) -> _Group:
        group = _Group(first.axis, first.inputs[:1])
        for name in group.tensors:
            producer = self.graph.producers.get(name)
            linked = self._scaled_alike(producer, group.axis) if producer else []
            group.sources += [] if linked else [name]
            for node in self.graph.readers.get(name, ()):
                layer = self.layers.get(node)
                if name in (alike := self._scaled_alike(node, group.axis)):
                    linked += alike
                elif layer and layer.can_change and layer.axis == group.axis:
                    group.readers.append(layer)
                elif node.op != "Shape":
                    group.is_closed = False
            group.is_closed &= name not in self.graph.outputs
            group.tensors += [new for new in dict.fromkeys(linked) if new not in group.tensors]
        return group

    def _scaled_alike(self, node: Node, axis: int) -> list[str]:
        """Return the inputs and the output of a node that a factor on each channel passes through."""
        shapes, x = self.graph.shapes, node.inputs[:1]
        if node.op == "Add":
            x = node.inputs
        elif node.op == "Mul":  # by a gate, or by a constant
            sizes = [shapes.get(name, torch.Size()).numel() for name in node.inputs]
            x = [node.inputs[sizes[1] > sizes[0]]] if sizes[0] != sizes[1] else []
        elif node.op not in _HOMOGENEOUS and not (node.op in _SPATIAL and axis == 1):
            return []
        found = [shapes.get(name, ()) for name in (*x, node.output)]
        alike = x and all(
            len(shape) == len(found[0]) > 1 and shape[axis] == found[0][axis] for shape in found
        )
        return [*x, node.output] if alike else []

    def _can_fold(self, name: str, axis: int) -> bool:
        node = self.graph.producers.get(name)
        if node in self.layers:
            return self.layers[node].can_change and self.layers[node].axis == axis
        if not node or _NORMS.get(node.op) != axis:
            return False
        return all(self.graph.constants.get(x, torch.empty(())).ndim == 1 for x in node.inputs[1:3])

    def _fold(self, node: Node, factors: Tensor) -> None:
        if node in self.layers:
            return self.layers[node].scale_outputs(factors)
        for index, name in enumerate(node.inputs[1:3], 1):
            scaled = self.graph.constants[name] * factors
            node.inputs[index] = self.graph.add_constant(f"{node.output}.{index}", scaled)
        self.graph.set_nodes(self.graph.nodes)

    def _multiply(
        self, name: str, nodes: list[Node], factors: Tensor, axis: int, readers: list[Layer]
    ) -> None:
        trailing = len(self.graph.shapes[name]) - 2 if axis == 1 else 0
        constant = self.graph.add_constant(f"{name}.factors", factors.view(-1, *[1] * trailing))
        self._insert(Node("Mul", [name, constant], [f"{name}.even"]), nodes)
        self.multiplies[f"{name}.even"] = [layer.node.output for layer in readers]

    def _insert(self, new: Node, readers: list[Node]) -> None:
        """Put a node between its first input and some readers of that."""
        for node in readers:
            node.inputs = [new.output if name == new.inputs[0] else name for name in node.inputs]
        self.graph.shapes[new.output] = self.graph.shapes[new.inputs[0]]
        self.graph.rewrite(lambda node: [new, node] if node is readers[0] else None)

    def _best_factors(self, readers: list[Layer], least_gain: float, ceiling: float = inf) -> Tensor | None:
        """Return what to divide each channel by, unless that lowers the rounding's error too little.

        No channel gets a range that goes past the `ceiling` of its values.
        """
        found = [(layer, extremes) for layer in readers if (extremes := self.extremes[layer])]
        if not found:
            return None
        heaviest = max(found, key=lambda pair: pair[0].work)[0]
        seen = torch.stack([extremes.channels for _, extremes in found]).amax(0)
        peaks = seen + _QUIETEST * seen.median() + 1e-4 * seen.max() + 1e-30
        weights = heaviest.matrices().abs().amax((1, 3)).flatten()
        weights = weights + 1e-3 * weights.max() + 1e-30
        options = [torch.ones_like(peaks), peaks, *(peaks**a / weights ** (1 - a) for a in _SHARES)]
        options = [factors.clamp(max=ceiling / (seen / factors).max()) for factors in options]
        options = [factors / factors.median() for factors in options]
        errors = torch.stack([sum(_error(*pair, factors) for pair in found) for factors in options])  # type: ignore[misc]
        return options[int(errors.argmin())] if errors[0] > least_gain * errors.min() else None


def _error(layer: Layer, extremes: Extremes, factors: Tensor) -> Tensor:
    """Estimate the noise that rounding adds to a layer's output, as a share of that output's power."""
    weight = layer.matrices() * factors.view(layer.groups, 1, -1, 1)
    power = (extremes.power / factors.square()).view(layer.groups, -1, 1)
    squares = weight.square().sum(3)
    from_inputs = squares.sum(2) * ((extremes.channels / factors).max() / _STEPS) ** 2
    from_weights = (weight.abs().amax((2, 3)) / _WEIGHT_STEPS).square() * power.sum(1) * weight.shape[3]
    return (from_inputs + from_weights).sum() / (squares @ power).sum().clamp(min=1e-30)


def undo_multiply(graph: OnnxGraph, output: str, readers: list[Layer]) -> None:
    """Take out a multiplication that `Equalizer` added, since its readers stay in float."""
    node = graph.producers[output]
    for layer in readers:
        layer.scale_inputs(graph.constants[node.inputs[1]].flatten())
    node.op, node.inputs = "Identity", node.inputs[:1]


def scale_rows(graph: OnnxGraph, layer: Layer) -> str:
    """Have a Linear read each row divided by its peak, and multiply the result by that peak.

    That gives each row a range of its own as it runs, whatever else is in its batch. Returns the Linear's
    new output.
    """
    (x, weight, *bias), y = layer.node.inputs, layer.node.output
    size, top, peak, unit, product = (f"{y}.{part}" for part in ("size", "top", "peak", "unit", "rows"))
    scaled = f"{y}.scaled" if bias else y
    nodes = [
        Node("Abs", [x], [size]),
        Node("ReduceMax", [size, graph.add_constant("last_axis", [-1])], [top]),
        Node("Max", [top, graph.add_constant("least_peak", 1e-30)], [peak]),
        Node("Div", [x, peak], [unit]),
        Node("Linear", [unit, weight], [product], name=layer.node.name),
        Node("Mul", [product, peak], [scaled]),
        *(Node("Add", [scaled, name], [y]) for name in bias),
    ]
    graph.rewrite(lambda node: nodes if node is layer.node else None)
    return product


def undo_rows(graph: OnnxGraph, product: Node) -> None:
    """Take out what `scale_rows` put around a Linear, since that stays in float."""
    for node in (graph.producers[product.inputs[0]], graph.readers[product.output][0]):
        node.op, node.inputs = "Identity", node.inputs[:1]
