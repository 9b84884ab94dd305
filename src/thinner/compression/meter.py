"""Energy by the caller's meter: fitting a cost to its readings, and holding a result to them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from math import inf, nan, prod
from typing import Any

import numpy as np
from scipy.optimize import nnls
from torch import Tensor, nn

from thinner.compression.parts import PrunableParts
from thinner.compression.shrinker import BuiltModel
from thinner.compression.space import SearchSpace
from thinner.core.batches import Batch
from thinner.core.distributed import broadcast, is_main
from thinner.core.errors import BudgetError, ThinnerError
from thinner.core.progress import track
from thinner.core.state import clone
from thinner.graph.costs import Counted, Energy, Kernel, counts, kernels_along
from thinner.registry import register
from thinner.transforms.config import CompressionConfig, SlicedModel
from thinner.transforms.lowrank import stage_of

ECC_PAPER = (
    "ECC: Platform-Independent Energy-Constrained DNN Compression via a Bilinear Regression Model, Yang 2019"
)
_ATTEMPTS = 8
"""So many models are built, each for a lower aim, until the meter reads one as within the budget."""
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
        """Return a model's energy as a share of the original's."""
        whole = self.whole
        return self._joules(model) / whole

    def meet(
        self, build: Callable[[float], BuiltModel], share: float, floor: float
    ) -> tuple[BuiltModel, list[str]]:
        """Build a model that the meter, which has the last word, reads as within a share, with a note."""
        aim = share
        for attempt in range(_ATTEMPTS):
            built = build(aim)
            read = self.share(built.model)
            if read <= share:
                return built, [
                    f"Energy is by your meter: {read * self.whole:.4g} J, {read:.1%} of {self.whole:.4g} J."
                ]
            if aim <= floor:
                break
            aim = max(floor, aim - (read - share) - 0.002 * 2**attempt)
        raise BudgetError(
            f"energy={share:g} cannot be met: by the meter, the smallest model tried takes {read:.3f} of the "
            "original's energy. Ask for more, or average several runs in the meter if it is noisy."
        )

    def _joules(self, model: nn.Module) -> float:
        reading = broadcast(
            self.function(clone(model), self.example.map(Tensor.clone)) if is_main() else None
        )
        if not 0 < (joules := float(reading) if hasattr(reading, "__float__") else nan) < inf:  # type: ignore[arg-type]
            raise ThinnerError(f"meter(model, example) must return joules, above 0; it returned {reading!r}.")
        return joules


@register("ecc-energy", "cost", paper=ECC_PAPER, needs=("data", "meter"))
def fit_energy(parts: PrunableParts, meter: Meter, seed: int = 0, shims: bool = True) -> Energy:
    """Fit E(s) = a_0 + sum of a_j s_j s_j+1, with all a >= 0, to a meter's readings at random widths s.

    A layer's s_j s_j+1 is in proportion to its MACs, which also gives the term of a depthwise layer, of
    attention and of a factorized layer. So ranks are drawn at random too. The fit is by exact non-negative
    least squares, where the paper descends.
    """
    graph, random = parts.graph, np.random.default_rng(seed)
    whole = _macs(parts.slice(CompressionConfig))
    rows, readings, scale = [[*whole.values()]], [1.0], sum(whole.values()) or 1
    for _ in track(range(max(_FEWEST, _PER_TERM * (len(whole) + 1))), "Metering"):
        sliced = parts.slice(partial(_draw, parts, random), shims=shims)
        rows.append([*_macs(sliced).values()])
        readings.append(meter.share(parts.mock(sliced)))
    idle, rates = bilinear(np.array(rows) / scale, np.array(readings))
    return Energy(graph, 0, dict(zip(whole, rates / scale, strict=True)), idle)


def bilinear(products: np.ndarray, energy: np.ndarray) -> tuple[float, np.ndarray]:
    """Return a_0 and each a_j, from a row of products for each reading.

    Each a_j is a common rate plus its own, so that layers whose widths never vary apart get the same.
    """
    terms = products.shape[1]
    columns = np.c_[np.ones(len(energy)), products.sum(1), products]
    ridge = np.eye(terms, terms + 2, 2) * _RIDGE * np.sqrt(products.sum(0) * products.mean())[:, None]
    a = nnls(np.r_[columns, ridge], np.r_[energy, np.zeros(terms)], maxiter=100 * (terms + 2))[0]
    return float(a[0]), a[1] + a[2:]


def _draw(parts: PrunableParts, random: np.random.Generator) -> CompressionConfig:
    """Draw a width for every group, and a rank for half of the layers."""
    space = SearchSpace(parts, Counted(parts.graph, "macs"))
    choice = dict.fromkeys(space.variables, 0)
    for variable in space.offered("channels").values():
        choice[variable] = int(random.integers(len(variable.options)))
    for variable in space.offered("rank").values():
        option = int(random.integers(len(variable.options)))
        choice[variable] = option if random.random() < 0.5 else 0
    return space.config(choice)


def _macs(sliced: SlicedModel) -> dict[Any, float]:
    """Return the MACs of each of the original's products, or of the factors in its place."""
    found = defaultdict[Any, float](float)
    for count in counts(sliced.cut.graph, "macs"):
        found[count.of] += count(sliced.config["channels"])
    for layer, (form, rank) in sliced.config["rank"].items():
        stages = form.stages(stage_of(layer, sliced.cut), rank)
        for op, x in zip(layer.ops, layer.reads, strict=True):
            kernels = kernels_along(stages, Kernel.on(layer.window, x.shape).places)
            found[op] = sum(prod(k.made) * stage.weights for k, stage in zip(kernels, stages, strict=True))
    return found
