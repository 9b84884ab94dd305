"""Graphs that are written by hand, since an export takes seconds, and their files in each runtime."""

import pytest
import torch
from onnx import TensorProto, helper

from thinner import Batch
from thinner.backends import BACKENDS
from thinner.backends.export.formats import import_openvino
from thinner.quantization.int8 import INT8
from thinner.quantization.qdq.graph import Node, OnnxGraph
from thinner.quantization.qdq.quantizer import Quantizer, Samples

RUNTIMES = ("onnxruntime", "openvino")


def backend_of(runtime):
    """Return a back end, or skip the test. A plain import of OpenVINO would leave its telemetry on."""
    if runtime == "openvino":
        try:
            import_openvino()
        except ImportError:
            pytest.skip("needs the openvino extra")
    return BACKENDS[runtime]()


class Sketch:
    """Each method adds an op, whose output has the given name. The graph reads "x"."""

    def __init__(self):
        torch.manual_seed(0)
        self.nodes, self.constants = [], {}

    def op(self, op, name, *inputs, **attributes):
        names = [x if isinstance(x, str) else f"{name}.{i}" for i, x in enumerate(inputs)]
        self.constants |= {n: x for n, x in zip(names, inputs, strict=True) if not isinstance(x, str)}
        self.nodes.append(Node(op, names, [name], attributes, f"{name}/{op}"))
        return name

    def linear(self, name, x, inputs, outputs):
        return self.op(
            "Linear", name, x, torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs) / 4
        )

    def conv(self, name, x, inputs, outputs, size=1, groups=1):
        weight = torch.randn(outputs, inputs // groups, size, size) / (size * (inputs / groups) ** 0.5)
        return self.op("Conv", name, x, weight, torch.randn(outputs) / 4, group=groups, pads=[size // 2] * 4)

    def graph(self, *shape):
        self.op("Identity", "y", self.nodes[-1].output)
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *shape])
        empty = helper.make_graph(
            [], "sketch", [x], [helper.make_tensor_value_info("y", x.type.tensor_type.elem_type, None)]
        )
        shell = helper.make_model(empty, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
        return OnnxGraph(shell, self.nodes, self.constants)


def quantizer_of(graph, data, dialect, precision=INT8):
    """Calibrate a copy of a graph, for a damage that is each sample's squared error."""
    generator = torch.Generator().manual_seed(0)

    def project(batch, run):
        y = run({"x": batch.tensors[0]})[0]
        return (y * (2 * torch.randint(2, y.shape, generator=generator) - 1)).sum()

    samples = Samples([Batch((x,)) for x in data], lambda batch: [{"x": batch.tensors[0]}], project)
    with torch.no_grad():
        graph.trace(example := {"x": data[0][:1]})
        return Quantizer(graph.copy(), example, dialect, precision, samples)


def simulated(graph, x):
    return graph.run({"x": x})[0]


def served(backend, rounded, x):
    return torch.from_numpy(backend.load(rounded.proto().SerializeToString()).run({"x": x.numpy()})[0])


def error(got, want):
    """The squared error, as a share of the variance."""
    return float((got - want).square().sum() / (want - want.mean(0)).square().sum())
