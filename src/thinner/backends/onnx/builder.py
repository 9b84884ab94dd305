"""Making a model's quantized files, and checking the one that ships against its float model.

A file that is far off is made again with the layers that do the most damage left in float. If that does not
help either, there is no such file.
"""

import re
from collections import Counter
from typing import cast

import onnx
import torch
from torch import Tensor, nn

from thinner.backends.backend import Artifact, Backend, BuildOptions
from thinner.backends.export.formats import FLOAT_TYPE, input_shapes
from thinner.backends.onnx.module import GraphModule, KernelRun, OnnxModule
from thinner.backends.onnx.simulation import Simulation
from thinner.calibration.agreement import Agreement, agreements
from thinner.calibration.backward import Probe
from thinner.core.batches import Batch
from thinner.core.errors import PrecisionError
from thinner.core.products import fast_products
from thinner.core.weights import device_of
from thinner.quantization import Precision
from thinner.quantization.dialect import Dialect
from thinner.quantization.qdq.graph import Node, OnnxGraph
from thinner.quantization.qdq.layers import find_layers, find_weights
from thinner.quantization.qdq.quantizer import Quantizer, Samples
from thinner.quantization.qdq.ranges import Run
from thinner.quantization.qdq.simplify import simplify
from thinner.quantization.qdq.writer import RoundedGraph
from thinner.quantization.study import Calibration

_MOST_DIVERGENCE, _MOST_ERROR, _MOST_CHANGED = 0.1, 0.02, 0.3
"""A file is far off past this KL divergence of logits, 1 - R² of values, or share of lost agreement."""
_MARGIN, _ATTEMPTS = 0.4, 4
"""The next attempt aims at this share of what is allowed."""


class FileBuilder:
    """One model's exported graph, from which files are made in any precision, with any layers in float."""

    def __init__(
        self, backend: Backend, dialect: Dialect, exported: onnx.ModelProto, model: nn.Module, example: Batch
    ) -> None:
        self.backend, self.dialect, self.example = backend, dialect, example
        self.device = device_of(model)
        self.graph = OnnxGraph.read(exported, self.device)
        self.module = GraphModule(input_shapes(exported), model, example)
        self._quantizer: Quantizer | None = None
        simplify(self.graph, self.module.feeds(example)[0])

    def quantizer(self, options: BuildOptions) -> Quantizer:
        """Return the graph as calibrated for the options' data. After that, it serves mocks too."""
        assert options.precision
        if not self._quantizer or (options.calibration and not self._quantizer.samples):
            feed, dialect = self.module.feeds(self.example)[0], self.dialect
            samples = self._samples(options.calibration) if options.calibration else None
            protected = {name.rpartition(".")[0] for name in options.protected}
            with fast_products(self.device):
                self._quantizer = Quantizer(
                    self.graph.copy(), feed, dialect, options.precision, samples, protected
                )
        return self._quantizer

    def build(self, model: nn.Module, options: BuildOptions) -> Artifact:
        """Return the first file that keeps the model's answers. Without data, none is checked."""
        with fast_products(self.device):
            return self._build(model, options)

    def _build(self, model: nn.Module, options: BuildOptions) -> Artifact:
        precision, data, floats = options.precision, options.calibration, frozenset(options.floats)
        assert precision
        quantizer = None if precision.is_float else self.quantizer(options)
        if quantizer:
            rounded = quantizer.rounded(floats, fit=bool(data) and not options.plain)
        else:
            rounded = RoundedGraph(self.graph, {}, frozenset(), self.dialect)
        artifact = self._open(model, precision, rounded)
        if not data:
            return artifact
        for attempt in range(0 if options.plain else _ATTEMPTS):
            found = _compared(artifact, data, options.tolerance)
            if (excess := _excess(found, options.tolerance)) <= 1:
                break
            more = (
                quantizer.spare(floats, quantizer.damage(floats) * _MARGIN / excess) if quantizer else floats
            )
            if not quantizer or attempt == _ATTEMPTS - 1 or more == floats:
                raise _refusal(precision, found, len(floats))
            floats, rounded = more, quantizer.rounded(more, fit=True)
            artifact = self._open(model, precision, rounded)
        if cast(OnnxModule, artifact.model).is_wrong_as_timed(self.example):
            raise PrecisionError(
                f"{self.backend.name} computes the {precision} file wrongly when reshaped to the example."
            )
        simulation = Simulation(rounded, precision.float_type, self.module.inputs, model, self.example)
        if options.train and rounded.int8:
            options.train(simulation)
            artifact = self._open(model, precision, simulation.learnt())
        if not options.plain and (rounded.grids or precision.float_type != "float32"):
            held_out, outputs = data.sample.held_out, data.outputs
            artifact.simulated_damage = agreements(data.original, [simulation], held_out, outputs)[0].damage
        artifact.repaired = floats != frozenset(options.floats)
        _read_back(artifact, rounded)
        return artifact

    def _open(self, model: nn.Module, precision: Precision, rounded: RoundedGraph) -> Artifact:
        file = rounded.proto()
        file.metadata_props.add(key=FLOAT_TYPE, value=precision.float_type)
        return Artifact(self.backend, model, self.example, file.SerializeToString(), precision)

    def _samples(self, data: Calibration) -> Samples:
        batches, outputs, generator = data.sample.fitting, data.outputs, torch.Generator().manual_seed(0)

        def selected(batch: Batch, run: Run) -> dict[str, Tensor]:
            return outputs.select(self.module.through(run, batch), batch)

        def project(batch: Batch, run: Run) -> Tensor:
            return probe.project(selected(batch, run), generator) / data.predictions**0.5

        probe = Probe(outputs, selected(data.sample.largest_batch, self.graph.run))
        are_classes = set(outputs.kinds.values()) == {"logits"} and not outputs.maps
        return Samples(batches, self.module.feeds, project, rare_values_matter=not are_classes)


def _read_back(artifact: Artifact, rounded: RoundedGraph) -> None:
    """Ask the runtime which kernels it runs, and note the layers with weights that are not among the int8."""
    runs, graph = cast(OnnxModule, artifact.model).kernels(artifact.example), rounded.graph
    artifact.kernels = dict(
        Counter(f"{run.op} {run.dtype}" for run in runs if run.dtype != "other").most_common()
    )
    if artifact.precision and artifact.precision.is_float:
        return
    in_int8, weights = _layers_in_int8(runs, rounded), find_weights(graph)
    weighted = {node for node, layer in find_layers(graph).items() if layer.weight_name}
    floats: dict[str, bool] = {}
    for node in graph.nodes:
        own = weights.keys() & node.inputs
        own |= {name for name in node.captured if name in graph.constants and graph.constants[name].ndim > 1}
        is_stored = bool(own) and own <= rounded.grids.keys()
        if (own or node in weighted) and node not in in_int8 and not (node.op == "Gather" and is_stored):
            floats[node.module or node.name] = is_stored
    artifact.unquantized, artifact.stored = list(floats), [name for name, stored in floats.items() if stored]


def _layers_in_int8(runs: list[KernelRun], rounded: RoundedGraph) -> set[Node]:
    """Match layers with int8 kernels by name.

    A kernel may be renamed after an op that it has fused. The layers that no kernel names count as int8 if
    there is such a kernel for each of them.
    """
    layers = find_layers(rounded.graph)
    meant = {node for node, layer in layers.items() if layer.weight_name and node.output in rounded.int8}
    by_name = {node.output.removesuffix(".inner"): node for node in meant}  # as the file's output is called
    by_name |= {_stem(node.name): node for node in layers}
    matches = [(run, {by_name[name] for name in map(_stem, run.nodes) if name in by_name}) for run in runs]
    found = {node for run, nodes in matches if run.dtype == "int8" for node in nodes}
    lost = meant.difference(*(nodes for _, nodes in matches))
    unnamed = [run.op for run, nodes in matches if run.dtype == "int8" and not nodes]
    renamed = sum(op.endswith(rounded.dialect.products) for op in unnamed)
    return found | lost if renamed >= len(lost) else found


def _stem(name: str) -> str:
    """Strip what runtimes add to the name of a node that they fuse."""
    return re.sub(r"(_token_\d+|_quant|_nhwc|/(WithoutBiases|MatMulAddFusion|Dequantization).*)+$", "", name)


def _compared(artifact: Artifact, data: Calibration, tolerance: float) -> Agreement:
    """Return a file's agreement with its float model.

    Rare large values or a rare class may be missing from the held-out samples. Then all the others count.
    """
    model, served = artifact.pytorch_model, [artifact.model]
    found = agreements(model, served, data.sample.held_out, data.outputs)[0]
    if data.sample.unseen and (found.top1 is None or found.one_sided) and _excess(found, tolerance) <= 1:
        return agreements(model, served, data.sample.fitting, data.outputs)[0]
    return found


def _excess(found: Agreement, tolerance: float) -> float:
    """Return how many times as far off a file is as it may be."""
    error, limit = (found.damage, _MOST_DIVERGENCE) if found.r2 is None else (1 - found.r2, _MOST_ERROR)
    return max(error / max(limit, tolerance), (1 - found.kept) / _MOST_CHANGED)


def _refusal(precision: Precision, found: Agreement, floats: int) -> PrecisionError:
    figure = (
        f"R² is {found.r2:.3g}" if found.top1 is None else f"{found.top1:.1f}% of predictions are the same"
    )
    spared = f", with {floats} layers left in float" if floats else ""
    return PrecisionError(
        f"{precision} does not keep this model's answers: against its float form, {figure}{spared}."
    )
