"""The quantizer's steps, on graphs that are written by hand."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("onnxruntime")

import onnx

from tests.compression.models import noise
from tests.quantization.graphs import RUNTIMES, Sketch, backend_of, error, quantizer_of, served, simulated
from thinner.backends.onnxruntime import _TENSORRT
from thinner.backends.openvino import OpenVino
from thinner.quantization import Precision
from thinner.quantization.int8 import INT8, WHOLE_BYTE
from thinner.quantization.qdq.equalize import Equalizer
from thinner.quantization.qdq.ranges import Sensitivity


@pytest.fixture(params=RUNTIMES)
def backend(request):
    return backend_of(request.param)


def with_outlier(between):
    """The first channel that the last layer reads is a thousand times as large as the others."""
    net, loud = Sketch(), torch.tensor([1000.0, *[1] * 15])
    x = net.linear("first", "x", 16, 16)
    if between == "LayerNormalization":
        x = net.op(between, "between", x, loud, torch.zeros(16), axis=-1)
    else:
        net.constants["first.1"] *= loud[:, None]
        gate = [net.op("Sigmoid", "gate", "x")] if between == "Mul" else []
        x = net.op(between, "between", x, *gate)
    net.linear("last", x, 16, 8)
    net.constants["last.1"] /= loud
    return net.graph(16)


@pytest.mark.parametrize("between", ["Relu", "Swish", "LayerNormalization", "Mul"])
def test_equalizing_keeps_the_function_and_rescues_an_outlier_channel(between, backend, monkeypatch):
    graph, (x, *data) = with_outlier(between), noise(128, 16, batches=5)
    want, quantizer = simulated(graph, x), quantizer_of(graph, data, backend.dialect)
    assert error(simulated(quantizer.graph, x), want) < 1e-10
    assert error(served(backend, quantizer.rounded((), fit=True), x), want) < 5e-3
    monkeypatch.setattr(Equalizer, "run", lambda self: None)
    uneven = quantizer_of(graph, data, backend.dialect).rounded((), fit=True)
    assert error(simulated(uneven.graph, x), want) > 0.05


def test_a_gate_on_a_convolution_passes_the_factors_on():
    net = Sketch()
    x = net.op("Relu", "relu", net.conv("first", "x", 8, 8))
    gate = net.op("Sigmoid", "gate", net.conv("excite", net.op("GlobalAveragePool", "pool", x), 8, 8))
    net.conv("last", net.op("Mul", "gated", x, gate), 8, 8)
    net.constants["first.1"][0] *= 1000
    for name in ("excite.1", "last.1"):
        net.constants[name][:, 0] /= 1000
    graph, (x, *data) = net.graph(8, 4, 4), noise(64, 8, 4, 4)
    quantizer = quantizer_of(graph, data, backend_of("onnxruntime").dialect)
    assert len(quantizer.graph.nodes) == len(graph.nodes)
    assert error(simulated(quantizer.graph, x), simulated(graph, x)) < 1e-10
    assert error(simulated(quantizer.rounded((), fit=True).graph, x), simulated(graph, x)) < 5e-3


@pytest.mark.parametrize(("weight", "is_kept"), [(1e-9, False), (1.0, True)])
def test_a_range_reaches_a_far_value_only_if_that_matters(weight, is_kept):
    values, weights = torch.tensor([[-0.5, 0.5, 1, 30], [1, 1, 1, weight]], dtype=torch.float64)
    found = Sensitivity({"x": (values, weights)}, {}).range_of("x", "shifted")
    assert found.scale * found.high == pytest.approx(30 if is_kept else 1, rel=0.1)
    assert found.scale * found.low == pytest.approx(-0.5, abs=0.1)


def smooth(*shape, batches=4):
    """Noise whose channels and neighbouring positions are correlated, as a picture's are."""
    return [x / 4 + x.mean(1, keepdim=True) + x[:, :, :1, :1] for x in noise(*shape, batches=batches)]


@pytest.mark.parametrize("groups", [1, 8])
def test_fitted_weights_beat_the_nearest(groups, monkeypatch):
    monkeypatch.setattr("thinner.quantization.qdq.quantizer.WHOLE_BYTE", range(-7, 8))
    net, (x, *data) = Sketch(), smooth(32, 8, 6, 6)
    net.conv("only", "x", 8, 8, 3, groups)
    graph = net.graph(8, 6, 6)
    quantizer = quantizer_of(graph, data, OpenVino.dialect, Precision("int4", 4, 8, static=True))
    fitted, nearest = (simulated(quantizer.rounded((), fit=fit).graph, x) for fit in (True, False))
    assert error(fitted, simulated(graph, x)) < 0.6 * error(nearest, simulated(graph, x))


def mobile():
    net = Sketch()
    x = net.op("Relu", "relu", net.conv("stem", "x", 3, 16, 3))
    y = net.op("Swish", "swish", net.conv("depthwise", x, 16, 16, 3, groups=16))
    x = net.op("HardSwish", "hard", net.op("Add", "sum", x, net.conv("mix", y, 16, 16)))
    net.conv("head", x, 16, 8)
    return net.graph(3, 6, 6), noise(32, 3, 6, 6)


def attention():
    net = Sketch()
    x = net.op("LayerNormalization", "norm", "x", torch.ones(16), torch.zeros(16), axis=-1)
    q, k, v = (net.linear(name, x, 16, 16) for name in "qkv")
    scores = net.op("MatMul", "scores", q, net.op("Transpose", "turned", k, perm=[0, 2, 1]))
    mixed = net.op("MatMul", "mixed", net.op("Softmax", "shares", scores, axis=-1), v)
    net.op("Add", "sum", "x", net.linear("out", mixed, 16, 16))
    return net.graph(6, 16), noise(64, 6, 16)


def uneven():
    net = Sketch()
    net.linear("last", net.op("Relu", "relu", net.linear("first", "x", 32, 32)), 32, 8)
    return net.graph(32), [x * 10 ** (3 * torch.rand(64, 1)) for x in noise(64, 32)]


@pytest.mark.parametrize("make", [mobile, attention, uneven])
def test_the_simulation_predicts_the_file_which_answers_each_sample_alone(make, backend):
    graph, (x, *data) = make()
    rounded, want = quantizer_of(graph, data, backend.dialect).rounded((), fit=True), simulated(graph, x)
    got = served(backend, rounded, x)
    assert 1 / 1.5 < error(got, want) / error(simulated(rounded.graph, x), want) < 1.5
    assert 0 < error(got, want) < 0.02
    beside_loud = served(backend, rounded, torch.cat([x[:2], 100 * x[2:]]))[:2]
    assert torch.equal(beside_loud, got[:2])


def test_the_gradients_predict_the_damage_and_sparing_layers_lowers_it():
    graph, (x, *data) = mobile()
    quantizer = quantizer_of(graph, data, OpenVino.dialect)

    def damage(floats):
        got = simulated(quantizer.rounded(floats, fit=True).graph, x)
        return float((got - simulated(graph, x)).square().sum()) / len(x)

    floats = quantizer.spare((), quantizer.damage(()) / 2)
    assert 1 / 3 < quantizer.damage(()) / damage(()) < 3
    assert floats < quantizer.kinds.keys() and damage(floats) < 0.75 * damage(())


def integers(rounded):
    """The largest magnitude among each layer's weights in the file."""
    arrays = {t.name: onnx.numpy_helper.to_array(t) for t in rounded.proto().graph.initializer}
    return {
        n.partition(".")[0]: int(abs(a).max()) for n, a in arrays.items() if a.dtype == "int8" and a.ndim > 1
    }


@pytest.mark.parametrize(("precision", "top"), [(INT8, 64), (replace(INT8, grid=WHOLE_BYTE), 127)])
def test_weights_keep_to_their_grid_and_depthwise_ones_take_the_whole_byte(precision, top, backend):
    graph, data = mobile()
    rounded = quantizer_of(graph, data, backend.dialect, precision).rounded((), fit=True)
    assert integers(rounded) == {"stem": top, "depthwise": 127, "mix": top, "head": top}


@pytest.mark.parametrize("make", [mobile, attention])
def test_the_symmetric_form_has_only_signed_zero_points_of_zero(make):
    graph, (x, *data) = make()
    rounded = quantizer_of(graph, data, _TENSORRT).rounded((), fit=True)
    file = rounded.proto().graph
    arrays = {t.name: onnx.numpy_helper.to_array(t) for t in file.initializer}
    points = [
        arrays[name] for node in file.node if node.op_type.endswith("izeLinear") for name in node.input[2:]
    ]
    assert points and all(point.dtype == "int8" and not point.any() for point in points)
    assert error(simulated(rounded.graph, x), simulated(graph, x)) < 0.02


def test_a_layer_that_reads_only_the_inputs_shape_stays_in_float():
    net = Sketch()
    ones = net.op("Expand", "ones", torch.linspace(-1, 1, 16), net.op("Shape", "shape", "x"))
    net.op("Add", "sum", net.linear("positions", ones, 16, 16), net.linear("values", "x", 16, 16))
    quantizer = quantizer_of(net.graph(16), noise(32, 16), OpenVino.dialect)
    assert quantizer.rounded((), fit=True).int8 == {"values"}
