"""A file of lone layers, with which a runtime's profiler times one kernel at many widths."""

from collections.abc import Sequence

import numpy as np
import torch
from onnx import TensorProto, helper

from thinner.backends.onnx.module import Arrays
from thinner.graph.costs import Kernel
from thinner.quantization.dialect import Dialect
from thinner.quantization.qdq.graph import Node, OnnxGraph
from thinner.quantization.qdq.writer import Grid, RoundedGraph

_OPSET, _IR = 18, 8
_STEP, _UNSIGNED = 2**-7, {"low": 0, "high": 255, "signed": False}


def lone_layers(
    kernel: Kernel, sizes: Sequence[tuple[int, int]], dialect: Dialect, weight: int | None
) -> tuple[bytes, Arrays]:
    """Return a file with a layer for each number of inputs and outputs, and its inputs, which are all 255.

    The layer for `sizes[3]` is named "3/". With a `weight`, layers are in int8 and have just that value.
    """
    size, stride, padding, dilation = kernel.window
    feed = {f"x{n}": np.full(kernel.shape(n), 255 * _STEP, np.float32) for n, _ in sizes}
    constants, grids, nodes, outputs = {"step": torch.tensor(_STEP)}, {}, list[Node](), []

    def rounded(name: str) -> str:
        if weight and f"{name}.r" not in {node.output for node in nodes}:
            nodes.append(Node("Round", [name, "step"], [f"{name}.r"], _UNSIGNED))
        return f"{name}.r" if weight else name

    for index, (n, m) in enumerate(sizes):
        name, weights = (
            f"{index}/",
            torch.full((m, 1 if kernel.depthwise else n, *size), (weight or 1) * _STEP),
        )
        constants |= {f"w{index}": weights, f"b{index}": torch.zeros(m)}
        grids[f"w{index}"] = Grid(torch.full((m, *[1] * (weights.ndim - 1)), _STEP), 0, 127)
        window = {"strides": stride, "pads": 2 * padding, "dilations": dilation}
        attributes = window | {"group": n if kernel.depthwise else 1} if size else {}
        inputs = [rounded(f"x{n}"), f"w{index}", f"b{index}"]
        nodes.append(Node("Conv" if size else "Linear", inputs, [f"{name}y"], attributes, name))
        outputs.append(rounded(f"{name}y") if size else f"{name}y")

    inputs_info = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in feed.items()
    ]
    outputs_info = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    empty = helper.make_graph([], "layers", inputs_info, outputs_info)
    shell = helper.make_model(empty, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR)
    graph = OnnxGraph(shell, nodes, constants)
    graph.shapes = {f"{name}{end}": torch.Size(x.shape) for name, x in feed.items() for end in ("", ".r")}
    int8 = frozenset(f"{index}/y" for index in range(len(sizes)) if weight)
    return RoundedGraph(graph, grids if weight else {}, int8, dialect).proto().SerializeToString(), feed
