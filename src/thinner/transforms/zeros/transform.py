"""Zeros as a transform: a density for each layer, with its measured time and its predicted damage."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import ArrayLike

from thinner.backends import Backend, BuildOptions
from thinner.backends.sparse import Sparse, SparseArtifact
from thinner.backends.table import KernelTimes
from thinner.core.distributed import broadcast
from thinner.core.errors import BudgetError, ThinnerError
from thinner.core.progress import track
from thinner.core.state import clone
from thinner.graph import Cut, Graph
from thinner.graph.costs import Kernel, Widths
from thinner.graph.layers import Layer, find_layers
from thinner.pruning import Evidence
from thinner.training import Hook
from thinner.training.hooks import KeepZeros
from thinner.transforms.calibrator import Calibrator
from thinner.transforms.config import CompressionConfig, SlicedModel
from thinner.transforms.transform import TRANSFORMS, ChangedLayers, SizeGrid, Transform
from thinner.transforms.zeros.solver import SPARSE_SOFT_WEIGHT, Solver, recalibrated
from thinner.transforms.zeros.weights import count_at, size_of, weight_of

_DENSITIES: list[float] = np.geomspace(1, 0.02, 80)[1:].tolist()
_TIMED = (0.02, 0.12, 0.4, 1.0)
"""The densities at which kernels are timed. Between them, time is close to a line."""


class Zeros(Transform[Layer, float]):
    """Makes a layer's least useful weights zero. The option is the share that stays non-zero."""

    name, saves_only_time, soft_weight = "zeros", True, SPARSE_SOFT_WEIGHT

    def for_backend(self, backend: Backend) -> Self:
        if not isinstance(backend, Sparse):
            raise ThinnerError(
                "using='zeros' needs runtime='sparse', since other runtimes gain nothing from it."
            )
        self._backend = backend
        return self

    def find_parts(self, graph: Graph) -> list[Layer]:
        """Return the layers that the kernels speed up when few weights are left, and time their kernels."""
        layers, example = find_layers(graph), graph.batches[0]
        sparsest = SlicedModel(CompressionConfig(), clone(graph.model), Cut(graph, {}))
        for layer in layers:
            self.apply(sparsest, layer, _DENSITIES[-1])
        compiled = self._backend.build(sparsest.model, example, BuildOptions(protected=graph.protected))
        taken = broadcast(set(cast(SparseArtifact, compiled).outcome.timings))
        layers = [layer for layer in layers if layer.ops and (layer.ops[0].module or "model") in taken]
        if not layers:
            raise BudgetError(
                f"On an input of {example.shapes}, no layer gains from zeros. The kernels take linear "
                "layers and 2-d convolutions that are not ignored. Try a larger example, or another runtime."
            )
        tables = [KernelTimes(self._backend.at_density(density), graph.model) for density in _TIMED]
        self._seconds = {
            layer: [_seconds(layer, table) for table in tables]
            for layer in track(layers, "Timing sparse kernels")
        }
        for table in tables:
            table.save()
        return layers

    def options(self, part: Layer, grid: SizeGrid) -> list[float]:
        return _DENSITIES

    def cost_share(self, part: Layer, option: float, widths: Widths) -> float:
        """Follow the sparse timings, and then their last slope, until a dense kernel is the faster."""
        *sparse, dense = np.minimum.accumulate(self._seconds[part][::-1])[::-1]
        slope = (sparse[-1] - sparse[-2]) / (_TIMED[-2] - _TIMED[-3])
        end = max(dense, sparse[-1] + slope * (1 - _TIMED[-2]))
        return min(float(np.interp(option, _TIMED, [*sparse, end]) / dense), 1.0)

    def calibrated(self, parts: Sequence[Layer], calibrator: Calibrator) -> list[Layer]:
        return [layer for layer in parts if layer in calibrator.once(_damages)]

    def damage(self, part: Layer, options: Sequence[float], calibrator: Calibrator) -> ArrayLike:
        return calibrator.once(_damages)[part]

    def apply(self, sliced: SlicedModel, part: Layer, option: float) -> None:
        """Put the zeros anywhere."""
        weight = weight_of(part, sliced.model)
        generator = sliced.cache.setdefault(Zeros, torch.Generator().manual_seed(0))
        weight.mul_(torch.rand(weight.shape, generator=generator) < option)

    def apply_fitted(self, sliced: SlicedModel, calibrator: Calibrator) -> ChangedLayers:
        """Choose the zeros. The solver refits as it goes, and a later refit would fill them in."""
        solver = calibrator.once(_solver)
        counts = {layer: _count(layer, density) for layer, density in sliced.config[self.name].items()}
        sparse = solver.solve(counts, refitted=calibrator.refit)
        sliced.model = recalibrated(sparse, solver.evidence, calibrator.sample)
        return dict.fromkeys(calibrator.layers)

    def recovery_hooks(self, chosen: Mapping[Layer, float]) -> list[Hook]:
        return [KeepZeros([layer.weight for layer in chosen])]

    def describe(self, part: Layer, option: float) -> tuple[str, int, int]:
        return "weights", size_of(part), _count(part, option)

    def report_fields(self, chosen: Mapping[Layer, float]) -> dict[str, Any]:
        if not chosen:
            return {"notes": ["The kernels alone met the request, so no weight was made zero."]}
        kept = sum(_count(layer, density) for layer, density in chosen.items())
        return {"sparsity": 1 - kept / sum(map(size_of, chosen))}


TRANSFORMS.add(Zeros.name, Zeros)


def _solver(calibrator: Calibrator) -> Solver:
    evidence = Evidence(
        calibrator.graph, calibrator.sample.fitting, calibrator.outputs, None, calibrator.seed
    )
    return Solver(evidence, calibrator.parts[Zeros.name])


def _damages(calibrator: Calibrator) -> dict[Layer, Any]:
    return calibrator.once(_solver).damage([1 - density for density in _DENSITIES])


def _count(layer: Layer, density: float) -> int:
    return count_at(size_of(layer), 1 - density)


def _seconds(layer: Layer, table: KernelTimes) -> float:
    size = len(layer.inputs), len(layer.outputs)
    return sum(table.seconds(Kernel.on(layer.window, x.shape), [size])[0] for x in layer.reads)
