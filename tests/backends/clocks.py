"""Stand-ins for time, so that no test depends on how fast the machine is."""

from functools import cache
from math import prod
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from thinner.backends import Backend
from thinner.backends.export.formats import FLOAT_TYPE
from thinner.backends.onnx.backend import OnnxBackend
from thinner.backends.onnxruntime import OnnxRuntime

SHARES = {"float32": 1.0, "bfloat16": 0.75, "int8": 0.5}


def by_flops(model, example):
    """A nanosecond for each FLOP, and 20 microseconds for the call."""
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        example.feed(model)
    return 1e-9 * counter.get_total_flops() + 2e-5


def kernel_times(self, kernel, sizes, like, precision):
    each = 2e-9 * prod(kernel.made) * prod(kernel.window.kernel)
    return [1e-7 + each * m * (1 if kernel.depthwise else n) for n, m in sizes]


def file_kernel_times(self, kernel, sizes, like, precision):
    share = SHARES[precision.name if precision else "float32"]
    return [share * seconds for seconds in kernel_times(self, kernel, sizes, like, precision)]


def products_of(content, feed):
    """Return the op, the type and the FLOPs of each product in an ONNX file."""
    import onnx
    import onnxruntime

    file = onnx.load_from_string(content)
    float_type = {entry.key: entry.value for entry in file.metadata_props}.get(FLOAT_TYPE, "float32")
    rounded = {node.output[0] for node in file.graph.node if node.op_type == "DequantizeLinear"}
    nodes = [node for node in file.graph.node if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")]
    if not nodes:
        return []
    del file.graph.output[:]
    names = sorted({name for node in nodes for name in (*node.input[:2], node.output[0])})
    file.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    arrays = onnxruntime.InferenceSession(file.SerializeToString(), settings).run(names, feed)
    values, found = dict(zip(names, arrays, strict=True)), []
    for node in nodes:
        x, weight, y = (values[name] for name in (*node.input[:2], node.output[0]))
        each = weight[0].size if "Conv" in node.op_type else x.shape[-1]
        dtype = "int8" if rounded.issuperset(node.input[:2]) else float_type
        found.append((node.op_type, dtype, 2 * each * (x if node.op_type == "ConvTranspose" else y).size))
    return found


def make_up_time(patch, folder):
    """Every runtime takes the time of `by_flops`, of which a layer in an ONNX file takes its type's share.

    Returns those shares for a test to change, by type or, as in "int8 Conv", for one op.
    """
    shares, open_file = dict(SHARES), OnnxBackend.open

    def open_timed(backend, source, model, example):
        module = open_file(backend, source, model, example)
        content = source.read_bytes() if isinstance(source, Path) else source

        @cache
        def seconds():
            feed = {name: x.contiguous().numpy(force=True) for name, x in module.feeds(example)[0].items()}
            products = products_of(content, feed)
            return 2e-5 + 1e-9 * sum(shares.get(f"{t} {op}", shares[t]) * flops for op, t, flops in products)

        module.stopwatch = lambda example: seconds
        return module

    patch.setenv("THINNER_CACHE", str(folder / "cache"))
    patch.setattr("thinner.core.timing._SECONDS", 0)
    patch.setattr("thinner.core.timing._CALLS", 1)
    patch.setattr("thinner.backends.contention._OWN_CORE", 0)
    patch.setattr(Backend, "_time", lambda self, model, example, device: by_flops(model, example))
    patch.setattr(Backend, "time_kernel", kernel_times)
    patch.setattr(OnnxBackend, "open", open_timed)
    for backend in (OnnxBackend, OnnxRuntime):
        patch.setattr(backend, "time_kernel", file_kernel_times)
    return shares


@pytest.fixture(autouse=True, scope="session")
def no_waiting():
    """A machine that runs tests side by side does not become quiet."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("thinner.core.timing._WAIT", 0)
        yield


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """Made-up time, with a cache of its own."""
    return make_up_time(monkeypatch, tmp_path)
