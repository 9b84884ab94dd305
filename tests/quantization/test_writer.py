"""A runtime computes what the simulation does, and the report says which layers it runs in int8."""

from types import SimpleNamespace

import pytest
import torch

from tests.quantization.files import arrays, file_of, in_int8, in_onnxruntime, noise
from thinner.backends.onnx.builder import _read_back
from thinner.backends.onnxruntime import OnnxRuntime
from thinner.backends.openvino import OpenVino

SPREAD = torch.logspace(-1, 1, 16)
"""Channels this uneven are evened out with a multiplication."""
CONSTANTS = {
    "w": noise(16, 16) / SPREAD[:, None],
    "v": noise(16, 8),
    "kernel": noise(16, 16, 1, 1) / SPREAD[:, None, None],
    "second": noise(8, 16, 1, 1),
    "bias": noise(16),
    "factors": noise(16, 1, 1),
    "low": 0.2,
    "high": 0.5,
    "zero": 0.0,
    "six": 6.0,
    "uneven": noise(16, 16, 1, 1) * SPREAD[:, None, None, None] / 4,
    "one": [1],
    "flat": [0, -1],
}
ROWS, TOKENS, IMAGES = (
    noise(8, 16) * SPREAD,
    noise(8, 5, 16) * SPREAD,
    noise(8, 16, 7, 7) * SPREAD[:, None, None],
)
BRANCH = "branch () => ({0}) {{ {0} = MatMul (a, v) }}"
CASES = {
    "mean over tokens": (TOKENS, "a = ReduceMean <keepdims=0> (x, one)  y = MatMul (a, w)"),
    "sum over branches": (
        torch.stack([IMAGES, IMAGES.flip(0)], 1),
        "a = ReduceSum <keepdims=0> (x, one)  y = Conv (a, kernel)",
    ),
    "flattened image": (ROWS.view(8, 4, 2, 2), "a = Reshape (x, flat)  b = Relu (a)  y = MatMul (b, w)"),
    "relu before float": (ROWS, "a = Gemm (x, w, bias)  b = Relu (a)  y = Tanh (b)"),
    "two small layers": (ROWS, "a = Gemm (x, w, bias)  b = Relu (a)  y = Gemm (b, v)"),
    "last layer without a bias": (TOKENS, "a = MatMul (x, w)  b = Relu (a)  y = MatMul (b, v)"),
    "factors after a layer": (IMAGES, "a = Conv (x, kernel, bias)  b = Mul (a, factors)  y = Tanh (b)"),
    "clip above zero": (IMAGES, "a = Conv (x, kernel)  b = Clip (a, low, high)  y = Conv (b, second)"),
    "relu6": (
        noise(8, 16, 7, 7),
        "a = Conv (x, uneven, bias)  b = Clip (a, zero, six)  y = Conv (b, second)",
    ),
    "window past the edge": (
        IMAGES,
        "a = Conv (x, kernel)"
        "b = AveragePool <kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1, count_include_pad=1> (a)"
        "y = Conv (b, second)",
    ),
    "gates": (IMAGES, "a = Conv (x, kernel)  b = HardSwish (a)  c = Conv (b, second)  y = HardSigmoid (c)"),
}


@pytest.fixture(params=[OnnxRuntime, OpenVino])
def backend(request):
    pytest.importorskip(request.param.name)
    return request.param()


def served(backend, body, x, floats=()):
    """How far the file is from its simulation, and the layers that are reported to run in float."""
    feed = {"x": x}
    rounded = in_int8(
        file_of(body, feed, CONSTANTS, free=(0, 2, 3) if x.ndim == 4 else (0,)), feed, backend, floats=floats
    )
    session = backend.load(rounded.proto().SerializeToString())
    got, want = torch.tensor(session.run(arrays(feed))[0]), rounded.graph.run(feed)[0]
    model = SimpleNamespace(kernels=lambda example: session.profile(example, 1))
    artifact = SimpleNamespace(model=model, example=arrays(feed), precision=None)
    _read_back(artifact, rounded)
    return (got - want).norm() / want.norm(), artifact.unquantized


@pytest.mark.parametrize(("x", "body"), CASES.values(), ids=CASES)
def test_a_file_runs_in_int8_as_it_was_simulated(backend, x, body):
    error, unquantized = served(backend, body, x)
    assert error < 0.02
    assert not unquantized


@pytest.mark.parametrize(("floats", "is_kept"), [((), False), (("a_module",), True), (("y_module",), True)])
def test_the_rounding_does_the_work_of_a_relu6_between_int8_layers(floats, is_kept):
    pytest.importorskip("openvino")
    x, body = CASES["relu6"]
    file = file_of(body, feed := {"x": x}, CONSTANTS)
    graph = in_int8(file, feed, OpenVino(), floats=floats).graph
    assert any(node.op == "Clip" for node in graph.nodes) == is_kept
    got, want = graph.run(feed)[0], in_onnxruntime(file, feed)[0]
    assert (got - want).norm() < 0.05 * want.norm()


def test_a_layer_that_is_left_in_float_is_reported(backend):
    error, unquantized = served(backend, CASES["last layer without a bias"][1], TOKENS, floats=("y_module",))
    assert error < 0.02
    assert unquantized == ["y_module"]


def test_weights_in_a_branch_are_reported(backend):
    body = f"""
        a = MatMul (x, w)  top = ReduceMax <keepdims=0> (a)  is_high = Greater (top, high)
        y = If (is_high) <then_branch={BRANCH.format("first")}, else_branch={BRANCH.format("other")}>
    """
    assert served(backend, body, ROWS)[1] == ["y_module"]
