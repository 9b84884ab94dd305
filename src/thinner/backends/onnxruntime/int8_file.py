"""Making an int8 file, and checking it against its float model on held-out samples.

A file that is far off is made again with the tensors whose rounding does the damage left in float. If that
does not help either, there is no int8 file.
"""

import copy
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx
from onnx import helper
from torch import nn

from thinner.backends.backend import Artifact, Backend, BuildOptions, Calibration
from thinner.backends.export.formats import open_session
from thinner.backends.export.verb import Exported
from thinner.backends.onnxruntime.int8 import Feed, Int8Graph, Range, float_layers
from thinner.backends.onnxruntime.module import OnnxModule, feeds_of
from thinner.backends.onnxruntime.rewrites import add_constants, replace_nodes
from thinner.calibration.agreement import Agreement, agreements
from thinner.calibration.sample import rows_are_independent, some_of
from thinner.core.batches import Batch
from thinner.core.errors import PrecisionError
from thinner.core.progress import track
from thinner.core.state import clone
from thinner.graph.edits.substitutions import fold_norms
from thinner.quantization.int8 import INT8
from thinner.quantization.rounding import equalize, round_model

_WEIGHT_SAMPLES, _RANGE_SAMPLES, _TRIAL_SAMPLES = 256, 64, 16
"""The samples that fit the rounded weights, set the ranges of activations, and test rounding one tensor."""
_MOST_DIVERGENCE, _MOST_ERROR, _MOST_CHANGED = 0.1, 0.02, 0.3
"""A file is far off past this KL divergence of logits, 1 - R² of values, or share of lost agreement."""
_MARGIN = 0.6
"""The next attempt aims at this share of what is allowed."""
_ATTEMPTS = 5
_NEIGHBOURS = 4
"""Samples hurt each other if their errors are this many times as large in a batch as alone."""


@dataclass
class Int8Builder:
    """The attempts at one model's int8 file. `write` exports a float model."""

    backend: Backend
    write: Callable[..., Exported]
    model: nn.Module
    example: Batch
    options: BuildOptions
    exact: list[str] = field(default_factory=list, init=False)
    """The tensors that are not rounded."""
    by_row: bool = field(default=False, init=False)

    def build(self) -> Artifact:
        """Return the first file that keeps the model's answers. Without calibration data, none is checked."""
        folded = clone(fold_norms(self.model, [self.example]))
        data = self.options.calibration
        if not data:
            return self._open(self._graph(folded, [self.example]))
        fitting = some_of(data.sample.fitting, _WEIGHT_SAMPLES)
        batches = some_of(fitting, _RANGE_SAMPLES)
        equalize(folded, batches)
        rounded = clone(folded)
        round_model(rounded, INT8, fitting, data.outputs, self.options.floats)
        graph = self._graph(rounded, batches)
        artifact = self._open(graph)
        if graph.dynamic and self._depends_on_neighbours(artifact, data):
            self.by_row = True
            artifact = self._open(graph)
        for attempt in range(1, _ATTEMPTS + 1):
            found, checked = self._compared(artifact, data)
            excess = _excess(found, self.options.damage)
            if excess <= 1:
                return artifact
            if attempt == _ATTEMPTS:
                break
            self.exact += self._harmful(graph, _worst_batches(checked, found), excess, data)
            for name in graph.modules_at(self.exact):  # a layer in float has no use for rounded weights
                _copy_weights(folded.get_submodule(name), rounded.get_submodule(name))
            graph = self._graph(rounded, batches)
            if not (graph.static or graph.dynamic):
                break
            artifact = self._open(graph)
        raise _refusal(found, artifact)

    def _graph(self, model: nn.Module, batches: Sequence[Batch]) -> Int8Graph:
        with tempfile.TemporaryDirectory() as scratch:
            path, check = Path(scratch, "model.onnx"), bool(self.options.calibration)
            written = self.write(model, self.example, path, check=check, samples=batches[:1] if check else ())
            feeds = [feed for batch in batches for feed in feeds_of(self.model, batch, written.inputs)]
            return Int8Graph(path, feeds, self.options.floats, self.exact)

    def _open(self, graph: Int8Graph) -> Artifact:
        quantized = graph.quantized(by_row=self.by_row)
        content, floats = quantized.SerializeToString(), float_layers(quantized)
        return Artifact(self.backend, self.model, self.example, content, INT8, floats, bool(self.exact))

    def _compared(self, artifact: Artifact, data: Calibration) -> tuple[Agreement, list[Batch]]:
        """Return the file's agreement with its float model, and the batches that it was taken on.

        Rare large values or a rare class may be missing from the held-out samples. Then all the others count.
        """
        batches = data.sample.held_out
        found = agreements(self.model, [artifact.model], batches, data.outputs)[0]
        may_miss = data.sample.unseen and (found.top1 is None or found.one_sided)
        if may_miss and _excess(found, self.options.damage) <= 1:
            batches = data.sample.fitting
            found = agreements(self.model, [artifact.model], batches, data.outputs)[0]
        return found, batches

    def _depends_on_neighbours(self, artifact: Artifact, data: Calibration) -> bool:
        """Return whether samples do far worse in a batch, where they share the linear layers' ranges."""
        batch = max(data.sample.held_out, key=lambda batch: batch.size)
        file = cast(OnnxModule, artifact.model)
        any_batch_size = all(shape[0] is None for shape in file.inputs.values() if shape)
        if batch.size < 2 or not any_batch_size or not rows_are_independent(self.model, batch):
            return False
        rows = [batch.rows([row]) for row in range(min(batch.size, _TRIAL_SAMPLES))]
        together, alone = (
            np.array(agreements(self.model, [file], batches, data.outputs)[0].damages[: len(rows)]) + 1e-12
            for batches in ([batch], rows)
        )
        return bool(np.log(np.abs(together / alone)).mean() > np.log(_NEIGHBOURS))

    def _harmful(self, graph: Int8Graph, batches: list[Batch], excess: float, data: Calibration) -> list[str]:
        """Return the fewest tensors to leave unrounded for the file to pass, and at least as many as now."""
        simulation = _RoundingSession(graph)
        trial = OnnxModule(simulation, self.model, self.example)
        select = data.outputs.select
        wanted, damage = [select(batch.run(trial), batch) for batch in batches], dict[str, float]()
        for name in track(simulation.tensors, "Finding what int8 hurts"):
            simulation.rounded = name
            got = (select(batch.run(trial), batch) for batch in batches)
            each = map(data.outputs.damage, got, wanted)
            damage[name] = float(sum(value.nan_to_num(1e30, 1e30) for value in each))
        order = sorted(damage, key=lambda name: -damage[name])
        to_remove = sum(damage.values()) * (1 - _MARGIN / excess)
        count = 1 + sum(removed < to_remove for removed in accumulate(damage[name] for name in order))
        return order[: max(count, len(self.exact))]


def _excess(found: Agreement, damage: float) -> float:
    """Return how many times as far off a file is as it may be, given its float model's own damage."""
    error, limit = (found.damage, _MOST_DIVERGENCE) if found.r2 is None else (1 - found.r2, _MOST_ERROR)
    return max(error / max(limit, damage / 2), (1 - found.kept) / _MOST_CHANGED)


def _worst_batches(batches: Sequence[Batch], found: Agreement) -> list[Batch]:
    """Return the batches with the most damage, enough for a few samples."""
    each = np.split(np.array(found.damages), np.cumsum([batch.size for batch in batches])[:-1])
    ranked = [batches[index] for index in np.argsort([-part.mean() for part in each])]
    return ranked[: 1 + sum(count < _TRIAL_SAMPLES for count in accumulate(b.size for b in ranked))]


def _copy_weights(source: nn.Module, target: nn.Module) -> None:
    for name, weight in source.named_parameters(recurse=False):
        target.get_parameter(name).detach().copy_(weight)


def _refusal(found: Agreement, artifact: Artifact) -> PrecisionError:
    figure = (
        f"R² is {found.r2:.3g}" if found.top1 is None else f"{found.top1:.1f}% of predictions are the same"
    )
    return PrecisionError(
        f"int8 does not keep this model's answers: against its float form, {figure}, "
        f"with {len(artifact.unquantized)} layers left in float."
    )


class _RoundingSession:
    """A session of the float graph, in which only the tensor that `rounded` names is rounded as in int8."""

    def __init__(self, graph: Int8Graph) -> None:
        products = {node.name for node in graph.dynamic}
        self.tensors = list(dict.fromkeys([*graph.ranges, *(node.input[0] for node in graph.dynamic)]))
        self.rounded: str | None = None
        model = copy.deepcopy(graph.model)
        nodes, done = list[onnx.NodeProto](), set[str]()
        for node in model.graph.node:
            for index, x in enumerate(node.input):
                if (x in graph.ranges and x not in done) or (node.name in products and not index):
                    node.input[index] = f"{x}_{len(nodes)}"
                    nodes += _switch(model, x, x, node.input[index], graph.ranges.get(x))
            nodes.append(node)
            if (y := node.output[0]) in graph.ranges:
                done.add(y)
                node.output[0] = f"{y}_exact"
                nodes += _switch(model, y, node.output[0], y, graph.ranges[y])
        replace_nodes(model, nodes)
        for name in self.tensors:  # an input with a default, which callers do not see
            add_constants(model, {_flag(name): np.array(False)})
            model.graph.input.append(helper.make_tensor_value_info(_flag(name), onnx.TensorProto.BOOL, []))
        self.session = open_session(model.SerializeToString())
        self.get_inputs = self.session.get_inputs

    def run(self, outputs: Any, feed: Feed) -> Any:
        """Run the graph, as an ONNX Runtime session does."""
        flags = {_flag(self.rounded): np.array(True)} if self.rounded else {}
        return self.session.run(outputs, feed | flags)


def _flag(tensor: str) -> str:
    return f"round_{tensor}"


def _switch(model: onnx.ModelProto, tensor: str, x: str, y: str, ends: Range | None) -> list[onnx.NodeProto]:
    """Return nodes that copy x to y, rounded if the tensor's flag is set: within `ends`, or x's own range."""
    steps, scale, zero, rounded = (f"{y}_{part}" for part in ("steps", "scale", "zero", "rounded"))
    if ends is None:
        first = helper.make_node("DynamicQuantizeLinear", [x], [steps, scale, zero])
    else:
        size = np.array(max((ends[1] - ends[0]) / INT8.activation_steps, 1e-30), np.float32)
        add_constants(model, {scale: size, zero: np.array((-ends[0] / size).round(), np.uint8)})
        first = helper.make_node("QuantizeLinear", [x, scale, zero], [steps])
    return [
        first,
        helper.make_node("DequantizeLinear", [steps, scale, zero], [rounded]),
        helper.make_node("Where", [_flag(tensor), rounded, x], [y]),
    ]
