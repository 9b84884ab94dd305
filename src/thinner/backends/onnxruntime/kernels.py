"""Timing one product or convolution in ONNX Runtime, as it would run inside a larger model."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from thinner.backends.export.formats import CPU, open_session
from thinner.backends.onnxruntime.rewrites import padded_inputs
from thinner.graph.costs import Kernel

_ROUNDS, _OPSET, _IR = 5, 18, 8
_LAYOUT = {"ReorderInput", "ReorderOutput", "Transpose"}
"""A lone layer changes the layout on its way in and out. Between the layers of a model, it stays."""


def time_kernel(
    kernel: Kernel, sizes: Sequence[tuple[int, int]], provider: str, threads: int, *, quantized: bool
) -> list[float]:
    """Return the seconds for each number of inputs and outputs, from the runtime's own profiler."""
    with tempfile.TemporaryDirectory() as scratch:
        runs = []
        for index, (n, m) in enumerate(sizes):
            model, x = _lone_layer(kernel, n, m, quantized)
            runs.append((open_session(model, provider, threads, profile=Path(scratch, str(index))), x))
        for session, x in runs * _ROUNDS:
            session.run(None, {"x": x})
        profiles = (json.loads(Path(session.end_profiling()).read_bytes()) for session, _ in runs)
        return [_quickest(events, provider) for events in profiles]


def _quickest(events: list[dict[str, Any]], provider: str) -> float:
    """Return a profile's quickest round. A GPU's nodes only launch kernels, so there the whole run counts."""
    if provider == CPU:
        counted = [
            e for e in events if e["name"].endswith("kernel_time") and e["args"]["op_name"] not in _LAYOUT
        ]
    else:
        counted = [event for event in events if event["name"] == "model_run"]
    microseconds = np.array([event["dur"] for event in counted]).reshape(_ROUNDS, -1).sum(1)
    return (float(microseconds.min()) + 0.5) / 1e6


def _lone_layer(kernel: Kernel, inputs: int, outputs: int, quantized: bool) -> tuple[bytes, np.ndarray]:
    """Return a model of one node, and an input for it."""
    size, stride, padding, dilation = kernel.window
    if quantized and size and not kernel.depthwise:
        inputs = padded_inputs(inputs, size, stride)
    shape = (outputs, 1 if kernel.depthwise else inputs, *size) if size else (inputs, outputs)
    constants = {"w": np.ones(shape, np.int8 if quantized else np.float32)}
    if quantized:
        constants |= {"scale": np.array(0.01, np.float32), "zero": np.array(0, np.uint8)}
        constants |= {"scales": np.full(outputs, 0.01, np.float32), "zeros": np.zeros(outputs, np.int8)}
    options: dict[str, Any] = {}
    if size:
        options = {"strides": stride, "pads": 2 * padding, "dilations": dilation}
        options["group"] = inputs if kernel.depthwise else 1
    op, operands, kind = {
        (False, False): ("MatMul", "x w", TensorProto.FLOAT),
        (True, False): ("Conv", "x w", TensorProto.FLOAT),
        (False, True): ("com.microsoft:DynamicQuantizeMatMul", "x w scales zeros", TensorProto.FLOAT),
        (True, True): ("QLinearConv", "x scale zero w scales zeros scale zero", TensorProto.UINT8),
    }[bool(size), quantized]
    domain, _, op = op.rpartition(":")
    x = np.ones(kernel.shape(inputs), helper.tensor_dtype_to_np_dtype(kind))
    graph = helper.make_graph(
        [helper.make_node(op, operands.split(), ["y"], domain=domain, **options)],
        "layer",
        [helper.make_tensor_value_info("x", kind, x.shape)],
        [helper.make_tensor_value_info("y", kind, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR).SerializeToString(), x
