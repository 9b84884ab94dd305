"""Small ONNX graphs, written in ONNX's text form."""

import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from thinner.backends.onnx.backend import OnnxBackend
from thinner.quantization import Precision
from thinner.quantization.int8 import INT8
from thinner.quantization.qdq.graph import Feed, OnnxGraph
from thinner.quantization.qdq.quantizer import Quantizer
from thinner.quantization.qdq.simplify import simplify
from thinner.quantization.qdq.writer import RoundedGraph


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash(shape) % 2**31))


def file_of(body: str, feed: Feed, constants: dict, free: tuple[int, ...] = (0,)) -> onnx.ModelProto:
    """A file whose outputs are the tensors that begin with "y". Its inputs' `free` axes take any size."""
    graph = onnx.parser.parse_graph(f"graph () => () {{ {body} }}")
    for name, x in feed.items():
        shape = [f"{name}{axis}" if axis in free else size for axis, size in enumerate(x.shape)]
        graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    for name, value in constants.items():
        graph.initializer.append(numpy_helper.from_array(torch.as_tensor(value).numpy(), name))
    for node in graph.node:
        node.name = f"{node.output[0]}_module/{node.output[0]}_node"
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name.startswith("y"))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)


def arrays(feed: Feed) -> dict:
    return {name: x.numpy() for name, x in feed.items()}


def in_onnxruntime(file: onnx.ModelProto, feed: Feed) -> list[Tensor]:
    session = onnxruntime.InferenceSession(file.SerializeToString(), providers=["CPUExecutionProvider"])
    return [torch.tensor(y) for y in session.run(None, arrays(feed))]


def simplified(file: onnx.ModelProto, feed: Feed) -> OnnxGraph:
    graph = OnnxGraph.read(file, torch.device("cpu"))
    simplify(graph, feed)
    return graph


def in_int8(
    file: onnx.ModelProto, feed: Feed, backend: OnnxBackend, precision: Precision = INT8, floats: tuple = ()
) -> RoundedGraph:
    """The file rounded to the ranges of the feed."""
    return Quantizer(simplified(file, feed), feed, backend.dialect, precision).rounded(floats, fit=False)
