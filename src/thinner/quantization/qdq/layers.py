"""The nodes of a graph that multiply matrices, which are what int8 makes faster."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from thinner.graph.layers import Window
from thinner.quantization.qdq.graph import Node, OnnxGraph

Kind: TypeAlias = Literal["conv", "stem", "depthwise", "pooled", "transposed", "linear", "attention"]
"""Layers of one kind tend to gain or lose alike in int8. A stem reads few channels, such as an image's. A
pooled convolution has one position, as in a gate. Attention is any product of two activations."""

_WEIGHTED = ("Conv", "ConvTranspose", "Linear")
_KINDS: dict[str, Kind] = {"Linear": "linear", "ConvTranspose": "transposed", "MatMul": "attention"}
_STEM_CHANNELS = 4
_MACS_PER_VALUE = 30
"""Reading or writing a value takes about as long as so many MACs."""


@dataclass(eq=False)
class Layer:
    """A convolution, a Linear, or a product of two activations."""

    graph: OnnxGraph
    node: Node

    @cached_property
    def name(self) -> str:
        """What `floats` and the report call it: its module or, outside of any, its node."""
        name = self.node.module or self.node.name
        return f"{name}/attention" if self.kind == "attention" else name

    @cached_property
    def kind(self) -> Kind:
        if self.node.op != "Conv":
            return _KINDS[self.node.op]
        if self.groups > 1 and self.weight.shape[1] == 1:
            return "depthwise"
        if prod(self.graph.shapes[self.node.output][2:]) == 1:
            return "pooled"
        return "stem" if self.groups * self.weight.shape[1] <= _STEM_CHANNELS else "conv"

    @property
    def inputs(self) -> list[str]:
        """The activations that it multiplies."""
        return self.node.inputs[: 2 if self.node.op == "MatMul" else 1]

    @property
    def weight_name(self) -> str | None:
        return None if self.node.op == "MatMul" else self.node.inputs[1]

    @property
    def weight(self) -> Tensor:
        return self.graph.constants[self.node.inputs[1]]

    @property
    def bias(self) -> Tensor | None:
        return self.graph.constants[self.node.inputs[2]] if any(self.node.inputs[2:]) else None

    @property
    def groups(self) -> int:
        return self.node.attributes.get("group", 1)

    @property
    def axis(self) -> int:
        """The axis of the channels, in its input and in its output."""
        return 1 if self.node.op.startswith("Conv") else -1

    @property
    def window(self) -> Window:
        """A convolution's geometry, without its padding."""
        kernel, given = tuple(self.weight.shape[2:]), self.node.attributes
        stride, dilation = (tuple(given.get(name, [1] * len(kernel))) for name in ("strides", "dilations"))
        return Window(kernel, stride, (0,) * len(kernel), dilation)

    @property
    def can_change(self) -> bool:
        """Whether it is a matrix for each group, and no other node reads its weight."""
        return self.node.op in ("Conv", "Linear") and len(self.graph.readers[self.node.inputs[1]]) == 1

    @property
    def work(self) -> float:
        """A rough measure of its time on the example, in MACs."""
        x, y = (self.graph.shapes[name] for name in (self.node.inputs[0], self.node.output))
        each = self.weight[0].numel() if self.weight_name else x[-1]
        macs = each * (x if self.kind == "transposed" else y).numel()
        return macs + _MACS_PER_VALUE * (x.numel() + y.numel())

    def matrices(self) -> Tensor:
        """Return the weight as (groups, outputs, inputs, positions of the kernel)."""
        return self.weight.reshape(self.groups, -1, self.weight.shape[1], prod(self.weight.shape[2:]))

    def set_weight(self, values: Tensor) -> None:
        self.graph.constants[self.node.inputs[1]] = values.reshape(self.weight.shape)

    def set_bias(self, values: Tensor) -> None:
        """Replace the bias with one that is the layer's own."""
        self.node.inputs[2] = self.graph.add_constant(f"{self.node.output}.bias", values)
        self.graph.readers[self.node.inputs[2]] = [self.node]

    def scale_inputs(self, factors: Tensor) -> None:
        """Multiply the weights that read each channel."""
        self.set_weight(self.matrices() * factors.view(self.groups, 1, -1, 1))

    def scale_outputs(self, factors: Tensor) -> None:
        """Multiply each channel of the output."""
        self.set_weight(self.weight.flatten(1) * factors[:, None])
        if self.bias is not None:
            self.set_bias(self.bias * factors)


def find_layers(graph: OnnxGraph) -> dict[Node, Layer]:
    """Return the layers in the order in which they run."""

    def is_layer(node: Node) -> bool:
        if node.op == "MatMul":
            return all(len(graph.shapes.get(name, ())) > 2 for name in node.inputs)
        is_fixed = all(name in graph.constants for name in filter(None, node.inputs[1:]))
        return node.op in _WEIGHTED and is_fixed and node.inputs[0] in graph.shapes

    return {node: Layer(graph, node) for node in graph.nodes if is_layer(node)}


def find_weights(graph: OnnxGraph) -> dict[str, int]:
    """Return every float tensor that is used as weights, with the axis along which its scales run."""
    axes = {"Conv": 0, "Linear": 0, "ConvTranspose": 1, "LSTM": 1, "GRU": 1, "RNN": 1}
    found = {}
    for name, tensor in graph.constants.items():
        readers = graph.readers.get(name, [])
        if tensor.dtype != torch.float32 or tensor.ndim < 2 or not readers:
            continue
        if all(node.op in axes and name in node.inputs[1:3] for node in readers):
            found[name] = axes[readers[0].op]
        elif all(node.op in (*axes, "Gather", "MatMul", "Gemm", "Einsum") for node in readers):
            is_bias = any(node.op in axes and name in node.inputs[3:] for node in readers)
            found |= {} if is_bias else {name: 0 if any(n.op in axes for n in readers) else tensor.ndim - 1}
    return found
