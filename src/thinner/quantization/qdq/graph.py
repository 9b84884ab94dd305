"""An ONNX graph as plain objects that are easy to edit, and that run in PyTorch."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeAlias

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from thinner.quantization.qdq.ops import evaluate

Feed: TypeAlias = Mapping[str, Tensor]
"""A graph's inputs, by name."""


@dataclass(eq=False)
class Node:
    """One op. Besides ONNX's own there are Linear, Swish and Round, which the writer spells out."""

    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    """The exporter begins it with the module that ran the op, and a slash."""

    @property
    def output(self) -> str:
        """The first output."""
        return self.outputs[0]

    @property
    def module(self) -> str:
        """The name of the module that ran the op."""
        return self.name.rpartition("/")[0]

    @cached_property
    def captured(self) -> list[str]:
        """The outer tensors that the bodies of a branch or a loop read."""
        bodies = [body for body in self.attributes.values() if isinstance(body, onnx.GraphProto)]
        return sorted({name for body in bodies for name in _captured_by(body)})

    @property
    def reads(self) -> list[str]:
        """All the tensors that it needs."""
        return [name for name in self.inputs + self.captured if name]

    @classmethod
    def read(cls, node: onnx.NodeProto) -> Self:
        """Convert ONNX's own form of a node."""
        attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        return cls(node.op_type, list(node.input), list(node.output), attributes, node.name)

    def proto(self) -> onnx.NodeProto:
        """Return ONNX's own form of the node."""
        attributes = {name: value for name, value in self.attributes.items() if value != []}
        return helper.make_node(self.op, self.inputs, self.outputs, self.name, **attributes)


class OnnxGraph:
    """Nodes in the order in which they run, and their constants.

    A constant is replaced and never changed in place, so copies of a graph share their memory.

    Args:
        shell: The file without its nodes and constants: its inputs, outputs, opset and metadata.
        nodes: The ops.
        constants: The weights and other fixed tensors, by name.
    """

    def __init__(self, shell: onnx.ModelProto, nodes: list[Node], constants: dict[str, Tensor]) -> None:
        self.shell, self.constants = shell, constants
        self.outputs = [output.name for output in shell.graph.output]
        self.shapes: dict[str, torch.Size] = {}
        """The shape of each float32 tensor on the input that was last given to `trace`."""
        self.set_nodes(nodes)

    @classmethod
    def read(cls, model: onnx.ModelProto, device: torch.device) -> Self:
        """Take a file apart. Each output comes from an Identity, so that edits need not keep its name."""
        graph = model.graph
        constants = {
            tensor.name: torch.tensor(numpy_helper.to_array(tensor), device=device)
            for tensor in graph.initializer
        }
        nodes, inner = list(map(Node.read, graph.node)), {y.name: f"{y.name}.inner" for y in graph.output}
        inner = {name: new for name, new in inner.items() if any(name in node.outputs for node in nodes)}
        for node in nodes:
            node.inputs, node.outputs = ([inner.get(n, n) for n in x] for x in (node.inputs, node.outputs))
        nodes += [Node("Identity", [new], [name]) for name, new in inner.items()]
        empty = helper.make_graph([], graph.name, graph.input, graph.output)
        shell = helper.make_model(empty, opset_imports=model.opset_import, ir_version=model.ir_version)
        shell.metadata_props.extend(model.metadata_props)
        return cls(shell, nodes, constants)

    def proto(self) -> onnx.ModelProto:
        """Put a file together. The graph must hold only ONNX's own ops."""
        model = onnx.ModelProto()
        model.CopyFrom(self.shell)
        model.graph.node.extend(node.proto() for node in self.nodes)
        for name, tensor in self.constants.items():
            if name in self.readers or name in self.outputs:
                model.graph.initializer.append(numpy_helper.from_array(tensor.numpy(force=True), name))
        return model

    def copy(self) -> Self:
        """Return a graph that can be edited without changing this one."""
        nodes = [replace(node, inputs=list(node.inputs), outputs=list(node.outputs)) for node in self.nodes]
        twin = type(self)(self.shell, nodes, dict(self.constants))
        twin.shapes = dict(self.shapes)
        return twin

    def set_nodes(self, nodes: Sequence[Node]) -> None:
        """Make these the graph's nodes, but for those that no output needs. Every edit ends with this."""
        needed, self.nodes = set(self.outputs), list[Node]()
        for node in reversed(nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.reads)
                self.nodes.append(node)
        self.nodes.reverse()
        self.producers = {name: node for node in self.nodes for name in node.outputs}
        readers = defaultdict(list)
        for node in self.nodes:
            for name in node.reads:
                readers[name].append(node)
        self.readers: dict[str, list[Node]] = dict(readers)

    def rewrite(self, change: Callable[[Node], Sequence[Node] | None]) -> None:
        """Replace each node by those that `change` returns for it, unless that is None."""
        self.set_nodes([new for node in self.nodes for new in change(node) or [node]])

    def add_constant(self, name: str, value: Any) -> str:
        """Add a tensor or a plain value, on the device of the other constants, and return its name."""
        device = next((tensor.device for tensor in self.constants.values()), None)
        self.constants[name] = torch.as_tensor(value, device=device)
        return name

    def sole_reader(self, name: str) -> Node | None:
        """Return the one node that reads a tensor's values, if there is just one."""
        readers = [node for node in self.readers.get(name, ()) if node.op != "Shape"]
        return readers[0] if len(readers) == 1 else None

    def following(self, inputs: Iterable[str]) -> set[str]:
        """Return the tensors that depend on the values of some inputs, and not just on their shapes."""
        found = set(inputs)
        for node in self.nodes:
            if node.op not in ("Shape", "Size") and not found.isdisjoint(node.reads):
                found.update(node.outputs)
        return found

    def made_by(self, name: str, op: str) -> Node | None:
        """Return the node that makes a tensor, if it is of this op."""
        node = self.producers.get(name)
        return node if node and node.op == op else None

    def evaluate(self, node: Node, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return a node's outputs by name, from `values` and the constants."""
        given = {name: values[name] if name in values else self.constants[name] for name in node.reads}
        return dict(zip(node.outputs, evaluate(node, given, self.shell), strict=False))

    def step(self, node: Node, values: dict[str, Tensor]) -> None:
        """Add a node's outputs to `values`, and take out what no later node reads."""
        values |= self.evaluate(node, values)
        for name in node.reads:
            if self.readers[name][-1] is node and name not in self.outputs:
                values.pop(name, None)

    def run(self, feed: Feed, watch: Callable[[str, Tensor], None] = lambda name, x: None) -> list[Tensor]:
        """Return the outputs. `watch` sees every tensor, and the feed may stand in for constants."""
        values = dict(feed)
        for name, tensor in feed.items():
            watch(name, tensor)
        for node in self.nodes:
            self.step(node, values)
            for name in filter(values.__contains__, node.outputs):
                watch(name, values[name])
        return [values[name] if name in values else self.constants[name] for name in self.outputs]

    def trace(self, feed: Feed) -> None:
        """Run once, and keep the shapes."""

        def keep(name: str, tensor: Tensor) -> None:
            if tensor.dtype == torch.float32:
                self.shapes[name] = tensor.shape

        self.run(feed, keep)


def _captured_by(body: onnx.GraphProto) -> Iterator[str]:
    nodes = list(map(Node.read, body.node))
    own = {tensor.name for tensor in (*body.input, *body.initializer)}
    own.update(name for node in nodes for name in node.outputs)
    return (name for node in nodes for name in node.reads if name not in own)
