"""Quantizing an exported model with ONNX Runtime's quantizer.

Convolutions, and the ops between them, get fixed ranges and stay in int8 from one to the next. Linear
layers find their input's range as they run, which transformers' outliers need. Weights have a scale for each
output and seven bits, as the eighth overflows on processors without VNNI.
"""

import copy
import tempfile
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
from onnxruntime import quantization

from thinner.backends.export.formats import open_session
from thinner.backends.export.verb import quiet
from thinner.backends.onnxruntime import rewrites
from thinner.backends.onnxruntime.module import run_on
from thinner.core.errors import ThinnerError, brief
from thinner.quantization.int8 import INT8

Feed: TypeAlias = dict[str, np.ndarray]
Range: TypeAlias = tuple[np.ndarray, np.ndarray]

_ELEMENTWISE = {"Add", "Mul", "Relu", "Clip", "Sigmoid", "LeakyRelu"}
_BETWEEN = {*_ELEMENTWISE, "MaxPool", "AveragePool", "Concat", "Resize"}
_PRODUCTS = {"MatMul", "Gemm"}
_WEIGHTED = {*_PRODUCTS, "Conv", "ConvTranspose", "Einsum", "Gather"}
_RECURRENT = {"LSTM", "GRU", "RNN"}
_KEPT_VALUES = 20_000
"""The number of a tensor's values in each batch that are kept for choosing its range."""
_POWER = 2.4
"""The norm of the error that a range minimises. Above 2, it spares the rare large values."""


class Int8Graph:
    """A float graph, and the choice of its nodes that will run in int8, with ranges taken from `feeds`.

    The modules in `floats` stay in float, and so do the nodes that make or read the tensors in `exact`.
    """

    def __init__(
        self, path: Path, feeds: Sequence[Feed], floats: Collection[str], exact: Collection[str] = ()
    ) -> None:
        self.model, self.feed = onnx.load(path), feeds[0]
        if self.model.ByteSize() >= onnx.checker.MAXIMUM_PROTOBUF:
            raise ThinnerError(
                "precision='int8' takes models of up to 2 GB. Ask for more speed, or leave it out."
            )
        graph, prefixes = self.model.graph, tuple(f"{module}{mark}" for module in floats for mark in "./")
        self.skipped = [node.name for node in graph.node if node.name.startswith(prefixes)]
        rewrites.pad_stems(self.model, self.skipped)
        rewrites.unshare_gemm_weights(self.model)
        exact = {*exact, *(before for before, after in _rectified(self.model).items() if after in exact)}
        for node in graph.node:
            if exact.intersection(node.input if node.op_type in _PRODUCTS else [*node.input, *node.output]):
                self.skipped.append(node.name)
        weights = {tensor.name for tensor in graph.initializer}
        self.static = _convolutional(self.model, self.skipped)
        self.dynamic = [
            node
            for node in graph.node
            if node.op_type in _PRODUCTS and node.input[1] in weights and node.name not in self.skipped
        ]
        self.ranges = _ranges(self.model, self.static, feeds) if self.static else {}

    def modules_at(self, tensors: Collection[str]) -> set[str]:
        """Return the modules that stay in float once these tensors are not rounded."""
        rectified = _rectified(self.model)
        layers = [node for node in self.static if node.op_type == "Conv"]
        made = [node for node in layers if rectified.get(node.output[0], node.output[0]) in tensors]
        reading = [node for node in [*layers, *self.dynamic] if node.input[0] in tensors]
        return {_module_of(node) for node in made + reading}

    def quantized(self, *, by_row: bool = False) -> onnx.ModelProto:
        """Return the int8 model. With `by_row`, each row that a linear layer reads has its own range."""
        if not (self.static or self.dynamic):
            raise ThinnerError("The model has no layer that int8 could take over. Leave out precision.")
        try:
            with quiet(), tempfile.TemporaryDirectory() as scratch:
                model = self._through_the_quantizer(Path(scratch, "model.onnx"))
        except Exception as error:
            raise ThinnerError(
                f"The model cannot be quantized ({brief(error)}). Leave out precision."
            ) from error
        rewrites.keep_sums_apart(model)
        rewrites.keep_in_float(model, self.skipped)
        if by_row:
            rewrites.scale_rows(model)
        return model

    def _through_the_quantizer(self, path: Path) -> onnx.ModelProto:
        shared = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}
        onnx.save(self.model, path)
        if self.static:
            pairs = _rectified(self.model).items()
            ranges = {a: self.ranges[b] for a, b in pairs if b in self.ranges} | self.ranges
            overrides = {name: [{"rmin": low, "rmax": high}] for name, (low, high) in ranges.items()}
            quantization.quantize_static(
                path,
                path,
                _FeedReader([self.feed]),
                activation_type=quantization.QuantType.QUInt8,
                nodes_to_quantize=[node.name for node in self.static],
                extra_options={"TensorQuantOverrides": overrides},
                **shared,
            )
        model = onnx.load(path)
        del model.graph.value_info[:]  # the quantizer transposes weights, and trips over their old shapes
        onnx.save(model, path)
        skipped = [*self.skipped, *(f"{name}_MatMul" for name in self.skipped)]  # as it renames a Gemm
        quantization.quantize_dynamic(path, path, ["MatMul"], nodes_to_exclude=skipped, **shared)
        return onnx.load(path)


def float_layers(model: onnx.ModelProto) -> list[str]:
    """Return the modules whose weights a quantized model holds in float, as read from its graph."""
    tensors = model.graph.initializer
    weights = {t.name for t in tensors if t.data_type == onnx.TensorProto.FLOAT and len(t.dims) > 1}
    weights |= {n.output[0] for n in model.graph.node if n.op_type == "Transpose" and n.input[0] in weights}
    found = (
        _module_of(node) or node.name
        for node in model.graph.node
        if node.op_type in _RECURRENT or (node.op_type in _WEIGHTED and weights.intersection(node.input))
    )
    return list(dict.fromkeys(found))


def _module_of(node: onnx.NodeProto) -> str:
    return node.name.rpartition("/")[0]


def _rectified(model: onnx.ModelProto) -> dict[str, str]:
    """Map each tensor that only a rectifier reads to that rectifier's output. The two share one range."""
    readers = Counter(name for node in model.graph.node for name in node.input)
    readers.update(output.name for output in model.graph.output)
    rectifiers = (node for node in model.graph.node if node.op_type in ("Relu", "Clip"))
    return {node.input[0]: node.output[0] for node in rectifiers if readers[node.input[0]] == 1}


def _convolutional(model: onnx.ModelProto, skipped: Collection[str]) -> list[onnx.NodeProto]:
    """Return the convolutions, and the ops between them whose inputs all come from such nodes."""
    weights, made, nodes = {tensor.name for tensor in model.graph.initializer}, set[str](), []
    for node in model.graph.node:
        data = {name for name in node.input if name and name not in weights}
        is_conv = node.op_type == "Conv" and node.input[1] in weights
        if node.name not in skipped and (is_conv or (node.op_type in _BETWEEN and data and data <= made)):
            nodes.append(node)
            made.update(node.output)
    return nodes


def _ranges(model: onnx.ModelProto, nodes: list[onnx.NodeProto], feeds: Sequence[Feed]) -> dict[str, Range]:
    """Return, for each activation, the range that rounds and clips it with the least error."""
    ends = {name for node in nodes for name in (node.input[0], node.output[0])}
    made = {node.output[0] for node in nodes}
    ends -= {before for before, after in _rectified(model).items() if after in made}
    names = sorted(ends - {tensor.name for tensor in model.graph.initializer})
    model = copy.deepcopy(model)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session, random = open_session(model.SerializeToString()), np.random.default_rng(0)
    kept: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for feed in feeds:
        for name, array in zip(names, run_on(session, feed), strict=True):
            flat = array.ravel()
            kept[name].append(flat[random.integers(len(flat), size=_KEPT_VALUES)])
    return {name: _best_range(np.concatenate(parts)) for name, parts in kept.items()}


def _best_range(values: np.ndarray) -> Range:
    low, high = min(values.min(), 0), max(values.max(), 0)
    counts, edges = np.histogram(values, 2048, (low, high + 1e-12))
    centres, shares = (edges[1:] + edges[:-1]) / 2, np.linspace(1, 0.1, 46)[:, None]
    below = (low * shares - centres).clip(0) ** _POWER @ counts
    above = (centres - high * shares).clip(0) ** _POWER @ counts
    steps = (high * shares.T - low * shares) / INT8.activation_steps
    errors = below[:, None] + above + np.count_nonzero(values) * (steps / 2) ** _POWER / (_POWER + 1)
    i, j = np.unravel_index(errors.argmin(), errors.shape)
    return np.array(low * shares[i, 0], np.float32), np.array(high * shares[j, 0], np.float32)


class _FeedReader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Sequence[Feed]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self.feeds, None)
