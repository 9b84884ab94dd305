"""How sparse to make each layer for a share of the time, and models on which to time that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from thinner.backends.sparse import Sparse
from thinner.backends.table import KernelTimes
from thinner.compression.allocate import Array, Term, allocate
from thinner.core.progress import track
from thinner.core.state import clone
from thinner.graph.cost.kernels import Kernel
from thinner.graph.layers import Layer
from thinner.sparsity import Solver
from thinner.sparsity.weights import weight_of

DENSITIES = np.geomspace(1, 0.02, 80)
"""A layer's options."""
_TIMED = (0.02, 0.12, 0.4, 1.0)
"""The densities at which kernels are timed. Between them, time is close to a line."""

Densities = dict[Layer, float]


class Sketch(NamedTuple):
    """A density for each layer."""

    design: Densities
    model: nn.Module

    def mock(self) -> nn.Module:
        """The model with that many zeros anywhere, which is only good for timing."""
        model, generator = clone(self.model), torch.Generator().manual_seed(0)
        for layer, density in self.design.items():
            weight = weight_of(layer, model)
            weight.mul_(torch.rand(weight.shape, generator=generator) < density)
        return model


@dataclass
class DensityAllocator:
    """The solver's layers, each with its measured time and its predicted damage at every density."""

    solver: Solver
    backend: Sparse
    model: nn.Module
    seconds: dict[Layer, Array] = field(init=False)

    def __post_init__(self) -> None:
        lookups = [KernelTimes(self.backend.at_density(density), self.model) for density in _TIMED]
        layers = track(self.solver.layers, "Timing sparse kernels")
        self.seconds = {layer: _curve([_seconds(layer, each) for each in lookups]) for layer in layers}
        for lookup in lookups:
            lookup.save()

    @cached_property
    def damage(self) -> dict[Layer, Array]:
        """Of the layers that calibration sees. The others stay dense."""
        return self.solver.damage((1 - DENSITIES).tolist())

    def share(self, design: Densities) -> float:
        """Of the time that the layers take when they are dense."""
        spent = (np.interp(-design.get(layer, 1), -DENSITIES, times) for layer, times in self.seconds.items())
        return float(sum(spent) / self._whole)

    def uniform(self, density: float) -> Sketch:
        """The same density for all."""
        return self.sketch(dict.fromkeys(self.seconds, density))

    def best(self, share: float) -> Sketch:
        """The least damage for a share of the time."""
        if share >= 1:
            return self.sketch({})
        terms = [Term(partial(self._cost, layer), (), layer) for layer in self.damage]
        fixed = sum(times[0] for layer, times in self.seconds.items() if layer not in self.damage)
        choice = allocate(self.damage, terms, share * self._whole - fixed)
        return self.sketch({layer: float(DENSITIES[option]) for layer, option in choice.items() if option})

    def sketch(self, design: Densities) -> Sketch:
        """Of these densities."""
        return Sketch(design, self.model)

    def damage_of(self, design: Densities) -> dict[Layer, float]:
        """Each layer's share of the predicted damage."""
        found = {layer: float(np.interp(-d, -DENSITIES, self.damage[layer])) for layer, d in design.items()}
        return {layer: damage / (sum(found.values()) or 1) for layer, damage in found.items()}

    @cached_property
    def _whole(self) -> float:
        return float(sum(times[0] for times in self.seconds.values()))

    def _cost(self, layer: Layer, choice: Mapping[Any, Any]) -> Array:
        return self.seconds[layer][choice[layer]]


def _seconds(layer: Layer, lookup: KernelTimes) -> float:
    size = len(layer.inputs), len(layer.outputs)
    return sum(lookup.seconds(Kernel.on(layer.window, x.shape), [size])[0] for x in layer.reads)


def _curve(timed: list[float]) -> Array:
    """Time goes on along the last line through the sparse timings until a dense kernel is the faster."""
    *sparse, dense = np.minimum.accumulate(timed[::-1])[::-1]
    slope = (sparse[-1] - sparse[-2]) / (_TIMED[-2] - _TIMED[-3])
    end = max(dense, sparse[-1] + slope * (1 - _TIMED[-2]))
    return np.minimum(np.interp(DENSITIES, _TIMED, [*sparse, end]), dense)
