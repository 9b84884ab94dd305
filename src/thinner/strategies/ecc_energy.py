"""Fitting a model of energy to the user's meter."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from math import inf, nan, prod
from typing import Any

import numpy as np
from scipy.optimize import nnls
from torch import Tensor, nn

from thinner.compression.config import CompressionConfig
from thinner.compression.parts import PrunableParts
from thinner.compression.sliced import SlicedModel
from thinner.compression.space import SearchSpace
from thinner.core.batches import Batch
from thinner.core.distributed import broadcast, is_main
from thinner.core.errors import ThinnerError
from thinner.core.progress import track
from thinner.core.state import clone
from thinner.graph.cost.budgets import Counted
from thinner.graph.cost.counts import counts
from thinner.graph.cost.energy import Energy
from thinner.graph.cost.kernels import Kernel, kernels_along
from thinner.registry import register
from thinner.strategies.ecc import PAPER

_FEWEST, _PER_TERM = 24, 3
"""The readings to take: at least so many, and so many for each coefficient."""
_RIDGE = 1e-4
"""Settles what the readings cannot tell apart."""


@dataclass(frozen=True)
class Meter:
    """`function(model, example)` gives the joules of one run. It is handed copies, in the main process."""

    function: Callable[[nn.Module, Batch], float]
    original: nn.Module
    example: Batch

    @cached_property
    def whole(self) -> float:
        """The original's joules."""
        return self._joules(self.original)

    def share(self, model: nn.Module) -> float:
        """A model's energy as a share of the original's."""
        whole = self.whole
        return self._joules(model) / whole

    def _joules(self, model: nn.Module) -> float:
        reading = broadcast(
            self.function(clone(model), self.example.map(Tensor.clone)) if is_main() else None
        )
        if not 0 < (joules := float(reading) if hasattr(reading, "__float__") else nan) < inf:  # type: ignore[arg-type]
            raise ThinnerError(f"meter(model, example) must return joules, above 0; it returned {reading!r}.")
        return joules


@register("ecc-energy", "cost", paper=PAPER, needs=("data", "meter"))
def fit_energy(menu: PrunableParts, meter: Meter, seed: int = 0, shims: bool = True) -> Energy:
    """Fit E(s) = a_0 + sum of a_j s_j s_j+1, with all a >= 0, to a meter's readings at random widths s.

    A layer's s_j s_j+1 is in proportion to its MACs, which also gives the term of a depthwise layer, of
    attention and of a factorized layer. So ranks are drawn at random too. The fit is by exact non-negative
    least squares, where the paper descends.
    """
    graph, random = menu.graph, np.random.default_rng(seed)
    whole = _macs(SlicedModel.of(graph, CompressionConfig))
    rows, readings, scale = [[*whole.values()]], [1.0], sum(whole.values()) or 1
    for _ in track(range(max(_FEWEST, _PER_TERM * (len(whole) + 1))), "Metering"):
        outline = SlicedModel.of(graph, partial(_draw, menu, random), shims=shims)
        rows.append([*_macs(outline).values()])
        readings.append(meter.share(outline.mock()))
    idle, rates = bilinear(np.array(rows) / scale, np.array(readings))
    return Energy(graph, 0, dict(zip(whole, rates / scale, strict=True)), idle)


def bilinear(products: np.ndarray, energy: np.ndarray) -> tuple[float, np.ndarray]:
    """a_0 and each a_j, from a row of products for each reading.

    Each a_j is a common rate plus its own, so that layers whose widths never vary apart get the same.
    """
    terms = products.shape[1]
    columns = np.c_[np.ones(len(energy)), products.sum(1), products]
    ridge = np.eye(terms, terms + 2, 2) * _RIDGE * np.sqrt(products.sum(0) * products.mean())[:, None]
    a = nnls(np.r_[columns, ridge], np.r_[energy, np.zeros(terms)], maxiter=100 * (terms + 2))[0]
    return float(a[0]), a[1] + a[2:]


def _draw(menu: PrunableParts, random: np.random.Generator) -> CompressionConfig:
    space = SearchSpace(menu, Counted(menu.graph, "macs"))
    choice: dict[Any, int] = {group: int(random.integers(len(w))) for group, w in space.widths.items()}
    for layer, ranks in space.ranks.items():
        choice[layer] = int(random.integers(len(ranks))) * (random.random() < 0.5)
    return space.design(choice)


def _macs(outline: SlicedModel) -> dict[Any, float]:
    """The MACs of each of the original's products, or of the factors in its place."""
    found = defaultdict[Any, float](float)
    for count in counts(outline.cut.graph, "macs"):
        found[count.of] += count(outline.design.widths)
    for layer, (form, rank) in outline.design.ranks.items():
        stages = form.stages(outline.stage(layer), rank)
        for op, x in zip(layer.ops, layer.reads, strict=True):
            kernels = kernels_along(stages, Kernel.on(layer.window, x.shape).places)
            found[op] = sum(prod(k.made) * stage.weights for k, stage in zip(kernels, stages, strict=True))
    return found
