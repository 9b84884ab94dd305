"""Making a trained model sparse with the least damage, and predicting that damage."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from thinner.calibration.backward import Backward
from thinner.calibration.refit import Pair, refit
from thinner.calibration.sample import Sample
from thinner.calibration.statistics import Statistics, gather
from thinner.core.progress import track
from thinner.core.state import clone
from thinner.graph.layers import Layer
from thinner.graph.zeros import sparse_weights
from thinner.pruning import Evidence
from thinner.training.batchnorm import recalibrate_batchnorm
from thinner.transforms.calibrator import least_damaged
from thinner.transforms.zeros.curvature import Curvature, KroneckerFactor
from thinner.transforms.zeros.pattern import Pattern
from thinner.transforms.zeros.weights import Counts, at_least_float32, count_at, size_of

Array = NDArray[np.float64]

SPARSE_SOFT_WEIGHT = 3.0
"""The `soft_weight` with which a solved model recovers. Matching features alone only makes it worse."""
_LONGEST = 1024
"""Of a wider G only the diagonal is used."""
_WORK, _FEWEST_ITERATIONS, _MOST_ITERATIONS = 2e10, 21, 150
"""A layer gets as many iterations as so many multiply-accumulates allow."""
_TRIED, _TRIAL_ROWS, _TRIAL_ITERATIONS = (0.5, 0.8, 0.95), 128, 12
"""The sparsities at which a quick solution on some of a layer's rows measures its damage."""


class _Known(NamedTuple):
    curvature: Curvature
    mean: Tensor


@dataclass(frozen=True)
class Solver:
    """Finds sparse weights for some layers of `evidence.model`, from one calibration on its batches."""

    evidence: Evidence
    layers: Sequence[Layer]
    pattern: Pattern = field(default_factory=Pattern)
    _kept: dict[Layer, _Known] = field(default_factory=dict, init=False)

    def counts(self, sparsities: Mapping[Layer, float]) -> Counts:
        """Return the numbers of weights that leave these sparsities."""
        return {layer: count_at(size_of(layer), s, self.pattern.unit) for layer, s in sparsities.items()}

    def damage(self, sparsities: Sequence[float]) -> dict[Layer, Array]:
        """Return each layer's trace(G D A D^T) at each sparsity, before any refit.

        A layer that calibration cannot see, or on which no output depends, is left out.
        """
        layers = track(self._seen, "Trying sparsities")
        return {layer: self._damage(layer, np.asarray(sparsities, float)) for layer in layers}

    def solve(self, counts: Counts, *, refitted: bool = True) -> nn.Module:
        """Return a copy of the model in which each of these layers keeps so many weights.

        If `refitted`, the layers go front to back, and each first makes up for the errors that reach it.
        """
        evidence, waiting = self.evidence, dict(counts)
        model = clone(evidence.model)
        if refitted:
            project = partial(self._project, waiting)
            pairs = [
                Pair(layer, _Projecting.of(layer, project), torch.arange(len(layer.outputs)))
                for layer in self._seen
            ]
            with suppress(RuntimeError):  # as when forward keeps one call's tensors on the module
                refit(self._backward, model, pairs, evidence.graph.traces[0], evidence.batches, evidence.seed)
        for layer in track(list(waiting), "Choosing weights"):
            self._project(waiting, layer, model, layer.matrix(model))
        return model

    @cached_property
    def _backward(self) -> Backward:
        evidence = self.evidence
        return Backward.suited(evidence.model, self.layers, evidence.outputs, evidence.batches[0])

    @cached_property
    def _statistics(self) -> Statistics:
        model, batches, seed = self.evidence.model, self.evidence.batches, self.evidence.seed
        return gather(model, self.layers, batches, self.evidence.outputs, seed=seed, backward=self._backward)

    @cached_property
    def _sparse(self) -> set[str]:
        """The weights that have zeros already, which stay."""
        return sparse_weights(self.evidence.model)

    @cached_property
    def _seen(self) -> list[Layer]:
        return [layer for layer in self.layers if layer in self._statistics.moments]

    def _known(self, layer: Layer) -> _Known:
        """Return a layer's curvature. A large model's are not kept, since they would not fit in memory."""
        if layer in self._kept:
            return self._kept[layer]
        found = self._statistics.moments[layer]
        g = found.gradients
        is_whole = g.ndim == 2 and len(g) <= _LONGEST
        outputs = (
            KroneckerFactor.of(g) if is_whole else KroneckerFactor.diagonal(found.gradient_diagonal.sqrt())
        )
        known = _Known(Curvature(outputs, KroneckerFactor.of(found.inputs)), found.mean)
        if self._statistics.in_memory:
            self._kept[layer] = known
        return known

    def _keep(self, layer: Layer, scores: Tensor, count: int) -> Tensor:
        return self.pattern.keep(scores.unflatten(1, (-1, layer.area)), count).flatten(1)

    def _keep_among(self, live: Tensor, layer: Layer, scores: Tensor, count: int) -> Tensor:
        return self._keep(layer, scores * live, count) & live

    def _project(self, waiting: Counts, layer: Layer, model: nn.Module, matrix: Tensor) -> None:
        """Give the layer the sparse weight that is closest to `matrix`, and a shift for the lost mean."""
        count, matrix, keep = (
            waiting.get(layer, size_of(layer)),
            at_least_float32(matrix),
            partial(self._keep, layer),
        )
        if layer.weight in self._sparse:
            keep = partial(self._keep_among, layer.matrix(self.evidence.model) != 0, layer)
        if count >= size_of(layer):
            sparse = matrix
        elif layer in self._statistics.moments:
            curvature, mean = self._known(layer)
            iterations = int(np.clip(_WORK / curvature.work, _FEWEST_ITERATIONS, _MOST_ITERATIONS))
            sparse = curvature.sparsest(matrix, keep, count, iterations)
            layer.shift(model, (matrix - sparse) @ mean)
        else:
            sparse = matrix.where(keep(matrix.square(), count), 0)
        layer.set_matrix(model, sparse)
        waiting.pop(layer, None)

    def _damage(self, layer: Layer, sparsities: Array) -> Array:
        """Return the sum of the removed weights' own damages, times the share of that which trials leave."""
        curvature, weight = self._known(layer).curvature, at_least_float32(layer.matrix(self.evidence.model))
        alone = self._sum_of_least(layer, weight * curvature.scale, sparsities)
        if len(weight) > _TRIAL_ROWS:
            rows = torch.arange(len(weight)).view(-1, self.pattern.rows)[:: -(-len(weight) // _TRIAL_ROWS)]
            weight, scale = weight[rows.flatten()], curvature.outputs.scale[rows.flatten()]
            curvature = replace(curvature, outputs=KroneckerFactor.diagonal(scale))
        counts = [count_at(weight.numel(), sparsity, self.pattern.unit) for sparsity in _TRIED]
        trials = [
            curvature.sparsest(weight, partial(self._keep, layer), n, _TRIAL_ITERATIONS) for n in counts
        ]
        found = np.array(
            [*(curvature.damage(sparse - weight) for sparse in trials), curvature.damage(weight)]
        )
        densities = np.array([*counts, 0.5]) / weight.numel()
        expected = self._sum_of_least(layer, weight * curvature.scale, 1 - densities)
        tiny = 1e-9 * found[-1] + 1e-300
        shares = np.log((found + tiny) / (expected + tiny))
        return alone * np.exp(np.interp(-np.sqrt(1 - sparsities), -np.sqrt(densities), shares))

    def _sum_of_least(self, layer: Layer, scaled: Tensor, sparsities: Array) -> Array:
        squares = self.pattern.pool(scaled.square().unflatten(1, (-1, layer.area))).cpu().double().numpy()
        sums = np.concatenate([[0], np.sort(squares).cumsum()])
        return sums[np.rint(sparsities * len(squares)).astype(int)]


def recalibrated(sparse: nn.Module, evidence: Evidence, sample: Sample) -> nn.Module:
    """Return the model as it is or with BatchNorm's statistics measured anew, whichever is less damaged."""
    models, remeasured = [sparse], clone(sparse, share_weights=True)
    if recalibrate_batchnorm(remeasured, sample.fitting, evidence.graph.protected):
        models.append(remeasured)
    return least_damaged(evidence.model, models, sample, evidence.outputs)[0]


@dataclass(frozen=True, eq=False)
class _Projecting(Layer):
    """A layer that takes the closest sparse weight to the one that the refit finds for it."""

    project: Callable[[nn.Module, Tensor], None]

    @classmethod
    def of(cls, layer: Layer, project: Callable[[Layer, nn.Module, Tensor], None]) -> Layer:
        return cls(**vars(layer), project=partial(project, layer))

    def set_matrix(self, model: nn.Module, matrix: Tensor) -> None:
        self.project(model, matrix)
