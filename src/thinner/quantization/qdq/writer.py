"""Writing a rounded graph as standard ONNX, in the patterns that runtimes fuse into int8 kernels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx
import torch
from torch import Tensor

from thinner.graph.layers import Window
from thinner.quantization.dialect import Dialect
from thinner.quantization.qdq.graph import Node, OnnxGraph
from thinner.quantization.qdq.layers import Layer, find_layers
from thinner.quantization.qdq.placement import MOVES
from thinner.quantization.qdq.resize import as_products

_LARGEST_BIAS = 2**30
_GATES = ("Swish", "HardSwish", "HardSigmoid")


class Grid(NamedTuple):
    """A weight's values in the file: whole multiples of a scale for each slice along `axis`, up to `top`."""

    scales: Tensor
    """It has the weight's number of axes."""
    axis: int
    top: int


@dataclass
class RoundedGraph:
    """A graph with a Round after each tensor that is rounded, and with weights that lie on their grids."""

    graph: OnnxGraph
    grids: Mapping[str, Grid]
    int8: frozenset[str]
    """The first outputs of the nodes that run in int8. Any other's weights are at most stored so."""
    dialect: Dialect

    def proto(self) -> onnx.ModelProto:
        """Return the file."""
        return _Writer(self).write()


def channels_for(channels: int, window: Window, lanes: int) -> int:
    """Return the channels with which a convolution runs best. Windows that do not overlap unfold for free."""
    overlaps = any(k > s for k, s in zip(window.kernel, window.stride, strict=True))
    return max(channels, lanes) if overlaps else channels


class _Writer:
    def __init__(self, rounded: RoundedGraph) -> None:
        self.graph, self.grids, self.dialect = rounded.graph.copy(), rounded.grids, rounded.dialect
        self.int8, self.layers = rounded.int8, find_layers(self.graph)
        self.nodes: list[Node] = []
        self.made: set[str] = set()
        self.normed = {node.inputs[0] for node in self.graph.nodes if node.op == "LayerNormalization"}

    def write(self) -> onnx.ModelProto:
        for node in self.graph.nodes:
            if node.op == "Round":
                self._round(node.inputs[0], node, node.output)
            elif node in self.layers and self.layers[node].weight_name:
                self._layer(self.layers[node])
            elif node.op in _GATES:
                self._gated(node)
            elif node.op == "Gather" and self._is_table(node.inputs[0]) and not node.attributes.get("axis"):
                rows = self._add(
                    "Gather",
                    [self._integers(node.inputs[0]), node.inputs[1]],
                    f"{node.output}.int8",
                    node.name,
                )
                self._widen(rows, self.grids[node.inputs[0]].scales.flatten(), node.output)
            elif node.op == "Resize" and self._is_slow(node) and (nodes := as_products(self.graph, node)):
                self.nodes += nodes
            else:
                self._other(node)
        self.graph.set_nodes(self.nodes)
        return self.graph.proto()

    def _other(self, node: Node) -> None:
        """Write an op as it is, unless a runtime would fuse it into a kernel that is slow or wrong."""
        op, given = node.op, node.attributes
        inputs = [self._stored(name) if name in self.grids else name for name in node.inputs]
        if self.dialect.rounds_outputs:
            if op == "Add" and node.output in self.normed:  # with the LayerNorm, it is several times as slow
                op = "Sum"
            elif op == "AveragePool" and given.get("ceil_mode") and given.get("count_include_pad"):
                inputs[0] = self._apart(inputs[0])  # in int8, the last window is divided by too much
            elif op in self.dialect.fused and self._would_undo_product(node):
                inputs[0] = self._apart(inputs[0])
        elif op == "Mul" and (sizes := self._sizes_to_state(node)):
            shape = self.graph.add_constant(f"{node.output}.shape", sizes)
            inputs[0] = self._add("Reshape", [inputs[0], shape], f"{node.output}.sized")
        self.nodes.append(Node(op, inputs, node.outputs, given, node.name))

    def _is_slow(self, resize: Node) -> bool:
        return self.dialect.slow_resize and not self.graph.made_by(resize.inputs[0], "Round")

    def _would_undo_product(self, activation: Node) -> bool:
        """Whether it follows an int8 Gemm or MatMul, and no rounding takes its place. Both would be float."""
        x, after = activation.inputs[0], self.graph.sole_reader(activation.output)
        if x not in self.int8 or not (product := self.graph.made_by(x, "Linear")):
            return False
        adds_bias = len(product.inputs) > 2 and len(self.graph.shapes[x]) != 2
        is_dropped = activation.op == "Relu" and after and after.op == "Round" and not after.attributes["low"]
        return not (adds_bias or is_dropped)

    def _sizes_to_state(self, node: Node) -> list[int]:
        """Return the shape of a Mul's factors, with 0 for any size, if its input must be said to have it.

        OpenVINO takes the factors into the rounding after them, wrongly if it cannot tell their axis's size.
        """
        (x, factors), shapes, after = node.inputs, self.graph.shapes, self.graph.sole_reader(node.output)
        while after and after.op in MOVES.union(self.dialect.fused):
            after = self.graph.sole_reader(after.output)
        if factors not in self.graph.constants or not after or after.op != "Round":
            return []
        source = self.graph.producers.get(x)
        while source and source.op in self.dialect.fused:
            source = self.graph.producers.get(source.inputs[0])
        sizes = [size if size > 1 else 0 for size in self.graph.constants[factors].shape]
        if source in self.layers or not any(sizes) or x not in shapes or shapes[x] != shapes.get(node.output):
            return []
        return [0] * (len(shapes[x]) - len(sizes)) + sizes

    def _apart(self, x: str) -> str:
        """Pass a tensor through an op that changes nothing, and across which nothing is fused."""
        return self._add("Sum", [x], f"{x}.apart")

    def _add(self, op: str, inputs: list[str], output: str, name: str = "", **attributes: Any) -> str:
        if output not in self.made:
            self.made.add(output)
            self.nodes.append(Node(op, inputs, [output], attributes, name))
        return output

    def _zero(self, value: int, dtype: torch.dtype) -> str:
        return self.graph.add_constant(f"{value}_as_{dtype}", torch.tensor(value, dtype=dtype))

    def _zero_point(self, rounding: Node) -> str:
        given = rounding.attributes
        return self._zero(0, torch.int8) if given["signed"] else self._zero(-given["low"], torch.uint8)

    def _round(self, x: str, like: Node, output: str) -> str:
        grid = [like.inputs[1], self._zero_point(like)]
        return self._add(
            "DequantizeLinear", [self._add("QuantizeLinear", [x, *grid], f"{output}.q"), *grid], output
        )

    def _is_table(self, name: str) -> bool:
        return name in self.grids and self.grids[name].axis == 1 and self.graph.constants[name].ndim == 2

    def _integers(self, name: str, *, transposed: bool = False) -> str:
        grid = self.grids[name]
        steps = (self.graph.constants[name] / grid.scales).round().clamp(-grid.top, grid.top).to(torch.int8)
        return self.graph.add_constant(f"{name}.q{'T' * transposed}", steps.T if transposed else steps)

    def _widen(self, integers: str, scales: Tensor, output: str) -> str:
        steps = self._add("Cast", [integers], f"{output}.steps", to=onnx.TensorProto.FLOAT)
        return self._add("Mul", [steps, self.graph.add_constant(f"{output}.scales", scales)], output)

    def _stored(self, name: str, *, transposed: bool = False) -> str:
        """Return a weight for an op that runs in float, by ops that runtimes fold as they load the file.

        ONNX Runtime would run a DequantizeLinear on every call, and OpenVINO a direct cast from int8 too.
        """
        if name not in self.grids:
            return self.graph.add_constant(f"{name}.T", self.graph.constants[name].T) if transposed else name
        scales = self.grids[name].scales
        integers = self._integers(name, transposed=transposed)
        wide = self._add("Cast", [integers], f"{integers}.int32", to=onnx.TensorProto.INT32)
        return self._widen(wide, scales.T if transposed else scales, f"{integers}.float")

    def _dequantized(self, integers: str, scales: Tensor, axis: int) -> str:
        """ONNX Runtime fuses a Gemm only with a zero point, and OpenVINO nothing that shares one."""
        grid = [self.graph.add_constant(f"{integers}.s", scales.flatten())]
        if self.dialect.rounds_outputs and self.graph.constants[integers].dtype == torch.int8:
            grid.append(
                self.graph.add_constant(f"{integers}.z", torch.zeros(scales.numel(), dtype=torch.int8))
            )
        return self._add("DequantizeLinear", [integers, *grid], f"{integers}.dq", axis=axis)

    def _layer(self, layer: Layer) -> None:
        node, (x, weight, *bias) = layer.node, layer.node.inputs
        is_matmul = node.op == "Linear" and len(self.graph.shapes[x]) != 2
        rounding = self.graph.made_by(x, "Round")
        if rounding and node.output in self.int8:
            grid, integers = self.grids[weight], self._integers(weight, transposed=is_matmul)
            x, integers = self._with_lanes(layer, rounding, integers)
            weight = self._dequantized(integers, grid.scales, 1 if is_matmul else grid.axis)
            if layer.bias is not None and self.dialect.rounds_outputs and not is_matmul:
                scales = grid.scales.flatten() * self.graph.constants[rounding.inputs[1]]
                steps = (layer.bias / scales).round().clamp(-_LARGEST_BIAS, _LARGEST_BIAS).int()
                bias = [self._dequantized(self.graph.add_constant(f"{node.output}.b", steps), scales, 0)]
        else:
            weight = self._stored(weight, transposed=is_matmul)
            if rounding and self.dialect.rounds_outputs:  # or the runtime quantizes the layer by itself
                x = self._apart(x)
        if is_matmul:
            product = self._add("MatMul", [x, weight], f"{node.output}.p" if bias else node.output, node.name)
            for name in bias:
                self._add("Add", [product, name], node.output)
        elif node.op == "Linear":
            self._add("Gemm", [x, weight, *bias], node.output, node.name, transB=1)
        else:
            self._add(node.op, [x, weight, *bias], node.output, node.name, **node.attributes)

    def _with_lanes(self, layer: Layer, rounding: Node, integers: str) -> tuple[str, str]:
        """Give a stem's input and weight the channels of zeros with which it runs best."""
        channels = layer.weight.shape[1]
        extra = channels_for(channels, layer.window, self.dialect.lanes) - channels
        if layer.node.op != "Conv" or layer.groups > 1 or not extra:
            return rounding.output, integers
        name, steps = f"{layer.node.output}.wide", self.graph.constants[integers]
        pads = torch.zeros(2, steps.ndim, dtype=torch.int64)
        pads[1, 1] = extra
        x = self._add(
            "Pad", [rounding.inputs[0], self.graph.add_constant(f"{name}.pads", pads.flatten())], name
        )
        steps = torch.cat([steps, steps.new_zeros(len(steps), extra, *steps.shape[2:])], 1)
        return self._round(x, rounding, f"{name}.x"), self.graph.add_constant(f"{name}.w", steps)

    def _gated(self, node: Node) -> None:
        """Write an activation. In int8, its gate from 0 to 1 is one kernel, and the product another."""
        x, y = node.inputs[0], node.output
        rounding = self.graph.made_by(x, "Round") if y in self.int8 else None
        if not rounding and node.op != "Swish":
            return self.nodes.append(node)
        if node.op == "Swish":
            gate = self._add("Sigmoid", [x], f"{y}.gate")
        else:  # the slope goes into the input's scale, and the rounding after the sum clips it
            assert rounding
            slope = 1 / 6 if node.op == "HardSwish" else node.attributes.get("alpha", 0.2)
            scale = self.graph.add_constant(f"{y}.slope", self.graph.constants[rounding.inputs[1]] * slope)
            sloped = self._add(
                "DequantizeLinear", [f"{x}.q", scale, self._zero_point(rounding)], f"{y}.sloped"
            )
            offset = self.graph.add_constant(f"{y}.offset", node.attributes.get("beta", 0.5))
            shift = self._add(
                "DequantizeLinear",
                [self._zero(1, torch.uint8), offset, self._zero(0, torch.uint8)],
                f"{y}.shift",
            )
            gate = self._add("Add", [sloped, shift], y if node.op == "HardSigmoid" else f"{y}.gate")
        if node.op != "HardSigmoid":
            unit = Node(
                "Round",
                [gate, self.graph.add_constant("unit_step", 1 / 255)],
                [],
                {"signed": False, "low": 0},
            )
            self._add("Mul", [x, self._round(gate, unit, f"{gate}.r") if rounding else gate], y, node.name)
