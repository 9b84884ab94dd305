"""Simulating the rounding of one tensor at a time in a float ONNX graph, all in one session."""

import copy
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from thinner.backends.export.formats import open_session
from thinner.backends.onnxruntime.int8 import Feed, Int8Graph, Range
from thinner.backends.onnxruntime.rewrites import replace_nodes
from thinner.quantization.int8 import INT8


class RoundingSession:
    """A session of the float graph, in which only the tensor that `rounded` names is rounded as in int8."""

    def __init__(self, graph: Int8Graph) -> None:
        products = {node.name for node in graph.dynamic}
        self.tensors = list(dict.fromkeys([*graph.ranges, *(node.input[0] for node in graph.dynamic)]))
        self.rounded: str | None = None
        model = copy.deepcopy(graph.model)
        nodes, done = list[onnx.NodeProto](), set[str]()
        for node in model.graph.node:
            for index, x in enumerate(node.input):
                if (x in graph.ranges and x not in done) or (node.name in products and not index):
                    node.input[index] = f"{x}_{len(nodes)}"
                    nodes += _switch(model, x, x, node.input[index], graph.ranges.get(x))
            nodes.append(node)
            if (y := node.output[0]) in graph.ranges:
                done.add(y)
                node.output[0] = f"{y}_exact"
                nodes += _switch(model, y, node.output[0], y, graph.ranges[y])
        replace_nodes(model, nodes)
        for name in self.tensors:  # an input with a default, which callers do not see
            model.graph.initializer.append(numpy_helper.from_array(np.array(False), _flag(name)))
            model.graph.input.append(helper.make_tensor_value_info(_flag(name), onnx.TensorProto.BOOL, []))
        self.session = open_session(model.SerializeToString())

    def get_inputs(self) -> Any:
        """Return the inputs, as an ONNX Runtime session does."""
        return self.session.get_inputs()

    def run(self, outputs: Any, feed: Feed) -> Any:
        """Run the graph, as an ONNX Runtime session does."""
        return self.session.run(
            outputs, feed | ({_flag(self.rounded): np.array(True)} if self.rounded else {})
        )


def _flag(tensor: str) -> str:
    return f"round_{tensor}"


def _switch(model: onnx.ModelProto, tensor: str, x: str, y: str, ends: Range | None) -> list[onnx.NodeProto]:
    """Return nodes that copy x to y, rounded if the tensor's flag is set: within `ends`, or x's own range."""
    steps, scale, zero, rounded = (f"{y}_{part}" for part in ("steps", "scale", "zero", "rounded"))
    if ends is None:
        first = helper.make_node("DynamicQuantizeLinear", [x], [steps, scale, zero])
    else:
        size = np.array(max((ends[1] - ends[0]) / INT8.activation_steps, 1e-30), np.float32)
        constants: dict[str, Any] = {scale: size, zero: np.array((-ends[0] / size).round(), np.uint8)}
        model.graph.initializer.extend(map(numpy_helper.from_array, constants.values(), constants))
        first = helper.make_node("QuantizeLinear", [x, scale, zero], [steps])
    return [
        first,
        helper.make_node("DequantizeLinear", [steps, scale, zero], [rounded]),
        helper.make_node("Where", [_flag(tensor), rounded, x], [y]),
    ]
