"""Rewrites of an ONNX graph that keep its function, and steer ONNX Runtime to its fast int8 kernels."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

_LANES = 4
"""The direct int8 convolution reads this many channels at once. Any other count is unfolded first."""


def padded_inputs(channels: int, kernel: Sequence[int], stride: Sequence[int]) -> int:
    """Return the channels with which a convolution runs best. Windows that do not overlap unfold for free."""
    return max(channels, _LANES) if any(k > s for k, s in zip(kernel, stride, strict=True)) else channels


def pad_stems(model: onnx.ModelProto, skipped: Collection[str]) -> None:
    """Give the convolutions that read an image channels of zeros, up to the number that runs best."""
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Conv" and node.name not in skipped and (weight := weights.get(node.input[1])):
            settings = {item.name: helper.get_attribute_value(item) for item in node.attribute}
            _, channels, *kernel = weight.dims
            extra = padded_inputs(channels, kernel, settings.get("strides", [1] * len(kernel))) - channels
            if extra and settings.get("group", 1) == 1:
                pads = np.zeros((2, len(weight.dims)), np.int64)
                pads[1, 1] = extra
                wider = np.pad(numpy_helper.to_array(weight), pads.T)
                x, w, amounts = (f"{node.output[0]}_{part}" for part in ("x", "w", "pads"))
                add_constants(model, {w: wider, amounts: pads.ravel()})
                pad = helper.make_node("Pad", [node.input[0], amounts], [x], f"{node.name}_pad")
                node.input[:2] = x, w
                graph.node.insert(index, pad)
                if not any(weight.name in other.input for other in graph.node):
                    graph.initializer.remove(weight)


def keep_sums_apart(model: onnx.ModelProto) -> None:
    """Write each Add before a LayerNorm as a Sum, or the two are fused into an op several times as slow."""
    normed = {node.input[0] for node in model.graph.node if node.op_type == "LayerNormalization"}
    for node in model.graph.node:
        if node.op_type == "Add" and node.output[0] in normed:
            node.op_type = "Sum"


def unshare_gemm_weights(model: onnx.ModelProto) -> None:
    """Give each Gemm a weight of its own, since some releases of the quantizer transpose it in place."""
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    readers = Counter(name for node in graph.node for name in node.input)
    for node in graph.node:
        if node.op_type == "Gemm" and (name := node.input[1]) in weights and readers[name] > 1:
            readers[name] -= 1
            node.input[1] = f"{node.output[0]}_w"
            add_constants(model, {node.input[1]: numpy_helper.to_array(weights[name])})


def keep_in_float(model: onnx.ModelProto, names: Collection[str]) -> None:
    """Put a copy before each of these layers, or the runtime runs one between two int8 tensors in int8."""
    graph = model.graph
    dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.name in names and node.op_type in ("Conv", "ConvTranspose") and node.input[0] in dequantized:
            x, node.input[0] = node.input[0], f"{node.output[0]}_float"
            graph.node.insert(index, helper.make_node("Sum", [x], [node.input[0]], f"{node.name}_float"))


def scale_rows(model: onnx.ModelProto) -> None:
    """Divide each row that an int8 product reads by its largest value, and multiply its result by that.

    The product finds one range for all of its input, in which a small sample is lost beside a large one.
    """
    graph, nodes = model.graph, list[onnx.NodeProto]()
    add_constants(model, {"last_axis": np.array([-1], np.int64), "least_peak": np.array(1e-30, np.float32)})
    peaks: dict[str, str] = {}  # for each tensor on the way from the rounding to the rescaled product
    for node in graph.node:
        nodes.append(node)
        if node.op_type == "DynamicQuantizeLinear":
            x, (size, top, peak, scaled) = node.input[0], (f"{node.output[0]}_{i}" for i in range(4))
            nodes[-1:-1] = [
                helper.make_node("Abs", [x], [size]),
                helper.make_node("ReduceMax", [size, "last_axis"], [top]),
                helper.make_node("Max", [top, "least_peak"], [peak]),
                helper.make_node("Div", [x, peak], [scaled]),
            ]
            node.input[0], peaks[node.output[0]] = scaled, peak
        elif node.op_type in ("MatMulInteger", "Cast") and node.input[0] in peaks:
            peaks[node.output[0]] = peaks[node.input[0]]
        elif node.op_type == "Mul" and node.input[0] in peaks:
            y, node.output[0] = node.output[0], f"{node.output[0]}_by_row"
            nodes.append(helper.make_node("Mul", [node.output[0], peaks[node.input[0]]], [y]))
    replace_nodes(model, nodes)


def add_constants(model: onnx.ModelProto, arrays: dict[str, np.ndarray]) -> None:
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())


def replace_nodes(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> None:
    """Make these the graph's nodes. They may include those that it has."""
    count = len(model.graph.node)
    model.graph.node.extend(nodes)
    del model.graph.node[:count]
