"""What transforms know of the original model and its data, from which they predict damage."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from thinner.calibration.agreement import Agreement, agreements
from thinner.calibration.backward import Backward
from thinner.calibration.bfloat16 import Bfloat16Products, bfloat16_pays
from thinner.calibration.sample import Sample
from thinner.calibration.statistics import Statistics, gather
from thinner.calibration.taps import consumers
from thinner.core.distributed import broadcast
from thinner.core.errors import ThinnerError
from thinner.core.outputs import Outputs
from thinner.core.products import fast_products
from thinner.core.state import differentiating, evaluating, sandbox
from thinner.core.weights import device_of, named_tensors
from thinner.graph import Graph, Group
from thinner.graph.layers import Layer
from thinner.training.replicas import copy_from_main

T = TypeVar("T")


@dataclass(eq=False)
class Calibrator:
    """The original with its sample. Each measurement is taken on first use, and then serves every budget."""

    graph: Graph
    layers: Sequence[Layer]
    """All the layers that can be fitted to data, in the order in which they run."""
    parts: Mapping[str, Sequence[Any]]
    """The parts that each transform may change."""
    sample: Sample
    outputs: Outputs
    refit: bool = True
    """Whether the remaining weights may change to make up for what is removed."""
    seed: int = 0
    scorer: Callable[[Sequence[Group]], dict[Group, Tensor]] | None = None
    """Scores the units of each group, if a pruning criterion is to order them."""
    _results: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def once(self, measure: Callable[..., T], *arguments: Hashable) -> T:
        """Return `measure(self, *arguments)`, which is computed only the first time."""
        if (measure, arguments) not in self._results:
            with fast_products(device_of(self.graph.model)):
                self._results[measure, arguments] = measure(self, *arguments)
        return self._results[measure, arguments]

    @cached_property
    def roughly(self) -> Callable[[], AbstractContextManager[Any]]:
        """Makes a context for passes over the data that need not be exact. Nothing may be traced in it."""
        return Bfloat16Products if bfloat16_pays(self.graph.model, self.sample, self.outputs) else nullcontext

    @cached_property
    def backward(self) -> Backward:
        """The way to take gradients through the original."""
        model = self.graph.model
        with sandbox(model), evaluating(model), differentiating(model, ()):
            return Backward.suited(model, self.layers, self.outputs, self.sample.example)

    @cached_property
    def statistics(self) -> Statistics:
        """The second moments of the layers that are parts or that read a group, from one pass."""
        parts = [part for found in self.parts.values() for part in found]
        groups = [part for part in parts if isinstance(part, Group)]
        layers = [part for part in parts if isinstance(part, Layer)]
        readers = consumers(self.graph, self.layers)
        needed = {*layers, *(layer for group in groups for layer, _ in readers.get(group, ()))}
        with fast_products(device_of(self.graph.model)), self.roughly():
            return gather(
                self.graph.model,
                [layer for layer in dict.fromkeys([*self.layers, *layers]) if layer in needed],
                self.sample.fitting,
                self.outputs,
                gated=[group for group in groups if group not in readers or not group.exact],
                seed=self.seed,
                backward=self.backward,
            )


def least_damaged(
    original: nn.Module, models: Sequence[nn.Module], sample: Sample, outputs: Outputs
) -> tuple[nn.Module, Agreement]:
    """Return the model that follows the original best on the held-out samples, and its agreement."""
    with fast_products(device_of(original)):
        found = agreements(original, models, sample.held_out, outputs)
    finite = [index for index, agreement in enumerate(found) if agreement.damage < inf]
    if not finite:
        raise ThinnerError("The smaller model gives NaN or infinity. Remove less of it, or use float32.")
    best = broadcast(min(finite, key=lambda index: found[index].softened))
    copy_from_main(named_tensors(models[best]).values())
    return models[best], found[best]


def tail_sums(damage: Tensor) -> NDArray[np.float64]:
    """From the damage of losing each item, return an array whose entry n is that of keeping the first n."""
    return np.append(damage.double().cpu().numpy()[::-1].cumsum()[::-1], 0.0)
