"""The quantizer's steps in order: equalize, choose ranges, place the rounding, fit the weights."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import ceil
from statistics import median_high

import torch
from torch import Tensor

from thinner.core.batches import Batch
from thinner.quantization.dialect import Dialect
from thinner.quantization.int8 import WHOLE_BYTE
from thinner.quantization.precision import Precision
from thinner.quantization.qdq.clips import drop_clips, find_clipped
from thinner.quantization.qdq.equalize import (
    Equalizer,
    Extremes,
    measure_extremes,
    scale_rows,
    undo_multiply,
    undo_rows,
)
from thinner.quantization.qdq.fit import fit_layers
from thinner.quantization.qdq.graph import Feed, Node, OnnxGraph
from thinner.quantization.qdq.layers import Layer, find_layers, find_weights
from thinner.quantization.qdq.placement import Placement, Placer
from thinner.quantization.qdq.ranges import Form, Run, extremes_only, measure_sensitivity
from thinner.quantization.qdq.writer import Grid, RoundedGraph
from thinner.quantization.study import Study, is_among

_ROWS, _SAMPLES = 2**14, 112
"""Weights are fitted on enough samples to give a typical layer so many rows, and on at least so many."""
_VALUES, _LEAST_SAMPLES = 2**27, 32
"""They are fewer if the largest tensor would pass so many values."""
_PEAK_SAMPLES, _RANGE_SAMPLES = 160, 256
"""The least samples for the channels' peaks, and the most for the ranges."""
_FEEDBACK = 0.2
"""The share of a weight's damage that is left after error feedback and the bias's correction."""
_STORAGE = 1e-3
"""The damage that storing weights in int8 may do in all, where that saves only bytes."""
_SPARSE = 0.3
"""A weight with this share of zeros keeps them."""


@dataclass(frozen=True)
class Samples:
    """The data that a graph is quantized for."""

    batches: Sequence[Batch]
    feeds: Callable[[Batch], list[Feed]]
    project: Callable[[Batch, Run], Tensor]
    """Runs a batch through a graph, and returns a random projection of the outputs that count."""
    rare_values_matter: bool = False


class Quantizer(Study):
    """One float graph, calibrated once, from which a file is made for any choice of layers in float.

    Args:
        graph: As `simplify` leaves it. It is changed.
        example: An input, on which the layers' sizes are taken.
        dialect: What the runtime can fuse.
        precision: The weights' grid.
        samples: Without any, the files are fit only to be timed.
        protected: The modules whose weights are never rounded.
    """

    is_timed = True

    def __init__(
        self,
        graph: OnnxGraph,
        example: Feed,
        dialect: Dialect,
        precision: Precision,
        samples: Samples | None = None,
        protected: Collection[str] = (),
    ) -> None:
        self.graph, self.dialect, self.precision, self.samples = graph, dialect, precision, samples
        self._example_values = max(next(iter(example.values())).numel(), 1)
        extremes, extreme_batches = self._measure_extremes(example)
        uneven = self._equalize(extremes)
        graph.trace(example)

        self._all = find_layers(graph)
        # At a fixed shape, any other layer is a constant, which OpenVINO computes wrongly if it is rounded.
        varying = graph.following(example)
        self._layers = {
            node: layer
            for node, layer in self._all.items()
            if node.op in dialect.layers
            and node.output in varying
            and not is_among(layer.name, {*protected, *uneven})
        }
        self._placer = Placer(graph, self._all, dialect)
        self._axes = {
            name: axis
            for name, axis in find_weights(graph).items()
            if not any(is_among(node.module, protected) for node in graph.readers[name])
        }
        tensors = self._place(()).rounded
        if samples:
            objectives = [partial(samples.project, batch) for batch in extreme_batches]
            count = sum(batch.size for batch in extreme_batches)
            self._sensitivity = measure_sensitivity(graph, tensors, self._axes, objectives, count)
        else:
            self._sensitivity = extremes_only(graph, tensors, example)
        ceilings = {name: each.ceiling for name, each in find_clipped(graph, self._multiplies).items()}
        self._ranges = {
            name: self._sensitivity.range_of(name, self._form(name), ceilings.get(name, torch.inf))
            for name in tensors
        }

        self.kinds = {layer.name: layer.kind for layer in self._layers.values()}
        self.work = dict.fromkeys(self.kinds, 0.0)
        for layer in self._layers.values():
            self.work[layer.name] += layer.work

    def damage(self, floats: Collection[str]) -> float:
        placement = self._place(floats)
        weights = {self._layers[node].weight_name for node in placement.nodes if node in self._layers}
        rounding = sum(self._ranges[name].damage for name in sorted(set(placement.rounded.values())))
        return rounding + sum(damage for name, damage in self._weight_damage.items() if name in weights)

    def moves(self) -> list[frozenset[str]]:
        around: dict[str, set[str]] = {}
        for node, layer in self._layers.items():
            for name in (*layer.inputs, *self._placer.ends(node)):
                around.setdefault(name, set()).add(layer.name)
        return list(dict.fromkeys([*super().moves(), *map(frozenset, around.values())]))

    def rounded(self, floats: Collection[str], *, fit: bool) -> RoundedGraph:
        """Return the graph with all but `floats` in int8. Weights that are not `fit` are just rounded."""
        placement, graph = self._place(floats), self.graph.copy()
        int8, layers = frozenset(node.output for node in placement.nodes), find_layers(graph)
        for output, readers in self._multiplies.items():
            if int8.isdisjoint(readers):
                undo_multiply(graph, output, [layers[graph.producers[name]] for name in readers])
        for output in self._by_row:
            if output not in int8:
                undo_rows(graph, graph.producers[output])
        self._insert_rounding(graph, placement)
        precisions = self._precisions(placement)
        if fit and self.samples:
            sparse = [name for name in precisions if (graph.constants[name] == 0).float().mean() > _SPARSE]
            fit_layers(graph, self._feeds(self._fitting), precisions, sparse)
        if not self.dialect.rounds_outputs:  # such a runtime drops them itself
            drop_clips(graph, self._multiplies, int8)
        grids = {name: self._put_on_grid(graph, name, precision) for name, precision in precisions.items()}
        return RoundedGraph(graph, grids, int8, self.dialect)

    @cached_property
    def _fitting(self) -> list[Batch]:
        """The batches that fit the weights."""
        assert self.samples
        batches, shapes = self.samples.batches, self.graph.shapes
        values = sum(batch.tensors[0].numel() for batch in batches) / sum(batch.size for batch in batches)
        examples = values / self._example_values  # a sample's size, in examples
        layers = [layer for layer in find_layers(self.graph).values() if layer.weight_name]
        rows = [shapes[layer.node.output].numel() // len(layer.weight) for layer in layers]
        wanted = max(_ROWS / (examples * median_high(rows or [1])), _SAMPLES)
        return self._some(min(wanted, _VALUES / (examples * max(map(torch.Size.numel, shapes.values())))))

    def _some(self, count: float) -> list[Batch]:
        """Return evenly spaced batches with about so many samples."""
        assert self.samples
        batches = self.samples.batches
        share = max(count, _LEAST_SAMPLES) / sum(batch.size for batch in batches)
        wanted = ceil(min(share, 1) * len(batches))
        return [batches[int((index + 0.5) * len(batches) / wanted)] for index in range(wanted)]

    def _feeds(self, batches: Sequence[Batch]) -> list[Feed]:
        assert self.samples
        return [feed for batch in batches for feed in self.samples.feeds(batch)]

    def _measure_extremes(self, example: Feed) -> tuple[dict[str, Extremes], list[Batch]]:
        """Return the extremes of the layers' inputs, and batches for the ranges, with the most extreme."""
        if not self.samples:
            return measure_extremes(self.graph, [example]), []
        fitting = sum(batch.size for batch in self._fitting)
        batches = self._some(torch.inf if self.samples.rare_values_matter else max(fitting, _PEAK_SAMPLES))
        pairs = [(batch, feed) for batch in batches for feed in self.samples.feeds(batch)]
        extremes = measure_extremes(self.graph, [feed for _, feed in pairs])
        peaks = [
            torch.stack([s.max() for s in e.samples])
            for e in extremes.values()
            if len(e.samples) == len(pairs)
        ]
        usual = self._some(min(fitting / 2, _RANGE_SAMPLES))
        if not peaks:
            return extremes, usual
        excess = torch.stack([each / each.median().clamp(min=1e-30) for each in peaks]).amax(0)
        extreme = [pairs[index][0] for index in excess.argsort(descending=True)[: ceil(len(usual) / 3)]]
        return extremes, list({id(batch): batch for batch in (*usual, *extreme)}.values())

    def _equalize(self, extremes: dict[str, Extremes]) -> list[str]:
        """Even out channels, and samples where that can be done. Return the layers where it cannot."""
        weighted = [layer for layer in find_layers(self.graph).values() if layer.inputs[0] in extremes]
        uneven = [layer for layer in weighted if layer.weight_name and extremes[layer.inputs[0]].is_uneven]
        equalizer = Equalizer(self.graph, extremes, free_multiplies=self.dialect.free_multiplies)
        equalizer.run()
        by_row = {
            layer.node.output: scale_rows(self.graph, layer) for layer in uneven if layer.kind == "linear"
        }
        self._by_row = list(by_row.values())
        self._multiplies = {x: [by_row.get(y, y) for y in ys] for x, ys in equalizer.multiplies.items()}
        return [layer.name for layer in uneven if layer.kind != "linear"]

    def _form(self, name: str) -> Form:
        readers = [self._layers[node] for node in self.graph.readers.get(name, ()) if node in self._layers]
        if any(layer.inputs[1:] == [name] for layer in readers):
            return "signed" if self.precision.grid[-1] > 64 else "narrow"
        if "all" in self.dialect.symmetric:
            return "signed"
        return "symmetric" if any(layer.kind in self.dialect.symmetric for layer in readers) else "shifted"

    def _place(self, floats: Collection[str]) -> Placement:
        floats = set(floats)
        return self._placer.place(
            {n for n, layer in self._layers.items() if not is_among(layer.name, floats)}
        )

    def _precision_of(self, layer: Layer) -> Precision:
        """Depthwise kernels widen their operands before they multiply, so no processor saturates there."""
        is_plain = layer.kind == "depthwise" and len(layer.weight) == layer.groups
        return replace(self.precision, grid=WHOLE_BYTE) if is_plain else self.precision

    def _rounding_damage(self, name: str, top: float) -> float:
        peaks = self.graph.constants[name].abs().movedim(self._axes[name], 0).flatten(1).amax(1).cpu()
        squares = self._sensitivity.weights.get(name, 0.0)
        return float(((peaks / top).square() / 12 * squares).sum())

    @cached_property
    def _weight_damage(self) -> dict[str | None, float]:
        return {
            name: self._rounding_damage(name, self._precision_of(layer).grid[-1])
            * (_FEEDBACK if layer.can_change else 1)
            for layer in self._layers.values()
            if (name := layer.weight_name) in self._axes and name
        }

    @cached_property
    def _storage_damage(self) -> dict[str, float]:
        """The damage of each weight in a whole byte, in the order of damage for each byte saved."""
        fitted = {layer.weight_name for layer in self._all.values() if layer.can_change}
        damage = {n: self._rounding_damage(n, 127) * (_FEEDBACK if n in fitted else 1) for n in self._axes}
        return dict(sorted(damage.items(), key=lambda item: item[1] / self.graph.constants[item[0]].numel()))

    def _precisions(self, placement: Placement) -> dict[str, Precision]:
        """Return the grid of each weight that runs in int8, and of those that are cheap to store so."""
        running = [layer for node, layer in self._layers.items() if node in placement.nodes]
        found = {layer.weight_name: self._precision_of(layer) for layer in running if layer.weight_name}
        # A runtime would run a layer in int8 if both its operands were rounded.
        exact = {layer.weight_name for layer in self._all.values() if layer.inputs[0] in placement.rounded}
        left = _STORAGE
        for name, damage in self._storage_damage.items():
            if name not in found and name not in exact and damage <= left:
                found[name], left = replace(self.precision, grid=WHOLE_BYTE), left - damage
        return found

    def _insert_rounding(self, graph: OnnxGraph, placement: Placement) -> None:
        def rounding(name: str) -> Node:
            owner = placement.rounded[name]
            scale, low, high, signed, _ = self._ranges[owner]
            graph.shapes[f"{name}.r"] = graph.shapes[name]
            inputs = [name, graph.add_constant(f"{owner}.s", scale)]
            return Node("Round", inputs, [f"{name}.r"], {"low": low, "high": high, "signed": signed})

        nodes = [rounding(name) for name in placement.rounded if name not in graph.producers]
        for node in graph.nodes:
            node.inputs = [f"{name}.r" if name in placement.rounded else name for name in node.inputs]
            nodes += [node, *(rounding(name) for name in node.outputs if name in placement.rounded)]
        graph.set_nodes(nodes)

    def _put_on_grid(self, graph: OnnxGraph, name: str, precision: Precision) -> Grid:
        weight, axis, top = graph.constants[name], self._axes.get(name, 0), int(precision.grid[-1])
        others = [each for each in range(weight.ndim) if each != axis]
        scales = weight.abs().amax(others, keepdim=True) / top
        scales = scales.clamp(min=1e-20)
        for node in graph.readers[name]:  # a bias in integers must fit, even beside a filter of zeros
            if (rounding := graph.made_by(node.inputs[0], "Round")) and any(node.inputs[2:]) and not axis:
                least = graph.constants[node.inputs[2]].abs() / graph.constants[rounding.inputs[1]] / 2**29
                scales = scales.maximum(least.view_as(scales))
        graph.constants[name] = (weight / scales).round() * scales
        return Grid(scales, axis, top)
