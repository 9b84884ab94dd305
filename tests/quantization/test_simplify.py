"""Each rewrite gives the form that it promises, and keeps the function on inputs of another size."""

import pytest
import torch

from tests.quantization.files import file_of, in_onnxruntime, noise, simplified

CONSTANTS = {
    "w": noise(6, 6),
    "kernel": noise(4, 4, 3, 3),
    "four": noise(4).abs(),
    "six": noise(6).abs(),
    "half": 0.5,
    "zero": 0.0,
    "low": -1e9,
    "lowest": -torch.inf,
    "image": [-1, -2],
    "one": [1],
    "any": [-1],
}
KEYS = """
    lead = Shape <end=2> (x)  rows = Shape <start=2, end=3> (x)  width = Shape <start=3> (x)
    merged = Concat <axis=0> (any, rows, width)  parted = Concat <axis=0> (lead, width, rows)
    a = Reshape (x, merged)  b = Transpose <perm=[0, 2, 1]> (a)  y = Reshape (b, parted)
"""
GUARD = """
    seen = Greater (m, half)  mask = Where (seen, zero, {})  a = Add (m, mask)  p = Softmax (a)
    nan = IsNaN (p)  y = Where (nan, zero, p)
"""
CASES = {
    "constants": ("t = Transpose (w)  y = MatMul (x, t)", "Linear"),
    "bias": ("a = MatMul (x, w)  y = Add (six, a)", "Linear"),
    "bias that another reader lacks": (
        "a = MatMul (x, w)  b = Add (a, six)  y = Mul (a, b)",
        "Linear Add Mul",
    ),
    "gemm": ("y = Gemm <transB=1> (m, w, six)", "Linear"),
    "scaled gemm": ("y = Gemm <alpha=2.0> (m, w, six)", "Gemm"),
    "conv norm": ("a = Conv (x, kernel)  y = BatchNormalization (a, four, four, four, four)", "Conv"),
    "linear norm": ("a = Gemm (m, w, six)  y = BatchNormalization (a, six, six, six, six)", "Linear"),
    "norm on another axis": (
        "a = MatMul (x, w)  y = BatchNormalization (a, four, four, four, four)",
        "Linear BatchNormalization",
    ),
    "swish": ("a = Sigmoid (x)  y = Mul (a, x)", "Swish"),
    "pooling": ("y = ReduceMean <keepdims=0> (x, image)", "GlobalAveragePool Squeeze"),
    "kept axes": ("y = ReduceSum <keepdims=0> (x, one)", "ReduceSum Squeeze"),
    "keys": (KEYS, "Transpose"),
    "transposes": (
        "a = Transpose <perm=[0, 2, 3, 1]> (x)  y = Transpose <perm=[1, 0, 2, 3]> (a)",
        "Transpose",
    ),
    "scores": (
        "t = Transpose <perm=[0, 1, 3, 2]> (x)  q = Mul (x, half)  k = Mul (t, half)  y = MatMul (q, k)",
        "Transpose MatMul Mul",
    ),
    "finite mask": (GUARD.format("low"), "Greater Where Add Softmax"),
    "infinite mask": (GUARD.format("lowest"), "Greater Where Add Softmax IsNaN Where"),
}


@pytest.mark.parametrize(("body", "ops"), CASES.values(), ids=CASES)
def test_a_rewrite_keeps_the_function(body, ops):
    example, other = ({"x": noise(n, 4, n + 4, 6), "m": noise(8 * n, 6)} for n in (1, 3))
    file = file_of(body, example, CONSTANTS, free=(0, 2))
    graph = simplified(file, example)
    assert [node.op for node in graph.nodes if node.op != "Identity"] == ops.split()
    torch.testing.assert_close(graph.run(other), in_onnxruntime(file, other), atol=1e-4, rtol=1e-4)
