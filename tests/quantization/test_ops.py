"""Each op of the simulation computes what ONNX Runtime does."""

import pytest
import torch

from tests.quantization.files import file_of, in_onnxruntime, noise
from thinner.quantization.qdq.graph import OnnxGraph
from thinner.quantization.qdq.ops import _OPS, _conv

FEED = {"x": noise(2, 4, 7, 6), "m": noise(4, 6), "positive": noise(2, 4, 7, 6).abs() + 0.1}
CONSTANTS = {
    "w": noise(4, 2, 3, 3),
    "four": noise(4).abs(),
    "six": noise(6),
    "square": noise(6, 6),
    "slopes": noise(4, 1, 1),
    "mask": noise(7, 6) > 0,
    "half": 0.5,
    "numerators": [-7, 7],
    "axes": [-1, 1],
    "ends": [2**63 - 1, -1],
    "starts": [-100, 1],
    "steps": [2, 1],
    "back": [-1, -1],
    "places": [[5, 0], [1, 1], [2, 4], [0, 3]],
    "sizes": [1, 3],
    "shape": [0, -1, 2],
    "pads": [0, 0, 1, -1, 0, 1, 2, 0],
    "larger": [3, 1, 1],
    "scales": [1.0, 1.0, 2.0, 2.0],
}
UNARY = "Abs Cos Erf Exp Neg Relu Sigmoid Sin Tanh Elu Gelu HardSigmoid HardSwish LeakyRelu Softplus Softmax"
CASES = [
    *(f"{op} (x)" for op in f"{UNARY} LogSoftmax GlobalAveragePool Identity Transpose Squeeze Clip".split()),
    *(f"{op} (positive)" for op in ("Log", "Reciprocal", "Sqrt")),
    *(f"{op} (x, six)" for op in ("Add", "Sub", "Mul", "Div", "Max", "Min", "MatMul")),
    *(f"Reduce{kind} <keepdims=0> (x, axes)" for kind in ("Mean", "Sum", "Max", "L2")),
    "ReduceMean (x)",
    "Div (numerators, steps)",
    "Pow (positive, half)",
    "Where (mask, x, half)",
    'Clip (x, "", half)',
    'Gelu <approximate="tanh"> (x)',
    "HardSigmoid <alpha=0.3, beta=0.4> (x)",
    "PRelu (x, slopes)",
    "Conv <group=2, pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2]> (x, w, four)",
    'Conv <group=2, auto_pad="SAME_UPPER"> (x, w)',
    "ConvTranspose <group=2, pads=[1, 1, 1, 1], strides=[2, 2], output_padding=[1, 0]> (x, w, four)",
    "Gemm <alpha=2.0, beta=0.5, transB=1> (m, square, six)",
    'Einsum <equation="bchw,cw->bh"> (x, m)',
    "LayerNormalization <epsilon=0.1> (x, six, six)",
    "BatchNormalization (x, four, four, four, four)",
    "InstanceNormalization (x, four, four)",
    "MaxPool <kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1> (x)",
    "MaxPool <kernel_shape=[2, 2], pads=[0, 0, 1, 1]> (x)",
    "AveragePool <kernel_shape=[3, 3], pads=[1, 1, 1, 1]> (x)",
    "AveragePool <kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], count_include_pad=1> (x)",
    "AveragePool <kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1, count_include_pad=1> (x)",
    "Cast <to=1> (mask)",
    "Cast <to=7> (x)",
    "Shape <start=1, end=-1> (x)",
    "Reshape (x, shape)",
    "Unsqueeze (x, axes)",
    "Expand (m, larger)",
    "Tile (m, sizes)",
    "Concat <axis=-2> (x, positive)",
    "Split <axis=1> (x, sizes)",
    "Split <axis=2, num_outputs=2> (x)",
    "Slice (x, starts, ends, axes, steps)",
    "Slice (x, back, starts, axes, back)",
    "Gather <axis=-2> (x, axes)",
    "GatherElements <axis=1> (m, places)",
    "Pad (x, pads, half)",
    'Resize <mode="linear"> (x, "", scales)',
]


@pytest.mark.parametrize("case", CASES)
def test_an_op_equals_onnx_runtime(case):
    outputs = "y, y2" if case.startswith("Split") else "y"
    file = file_of(f"{outputs} = {case}", FEED, CONSTANTS)
    got = OnnxGraph.read(file, torch.device("cpu")).run(FEED)
    torch.testing.assert_close(got, in_onnxruntime(file, FEED), atol=1e-5, rtol=1e-4)


def test_every_op_of_onnx_has_a_case():
    assert _OPS.keys() - {case.split()[0] for case in CASES} == {"Linear", "Swish", "Round"}


def test_a_strided_pointwise_convolution_on_few_channels_takes_its_gradient_in_the_usual_layout():
    x = torch.randn(2, 4, 16, 16).contiguous(memory_format=torch.channels_last)
    weight = torch.randn(8, 4, 1, 1, requires_grad=True)
    assert _conv(x, weight, strides=[2, 2]).is_contiguous() and not _conv(x, weight).is_contiguous()
