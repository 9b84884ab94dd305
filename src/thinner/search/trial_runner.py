"""Making one child of a search: building, training, scoring and timing it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from thinner.backends.harness import LatencyHarness
from thinner.calibration.context import ModelContext
from thinner.core.digests import digest_bytes
from thinner.core.state import seeded
from thinner.core.timing import ratio_of
from thinner.distillation.recovery import recover
from thinner.graph import Graph, record
from thinner.graph.cost.counts import count_macs
from thinner.morphism.base import Morphism, MorphSite
from thinner.search.searcher import Child, Searcher
from thinner.search.trials import Size, TrialTiming
from thinner.training import Trainer, TrainingOptions
from thinner.training.labels import Loss
from thinner.training.optimizer import default_rate
from thinner.training.trainer import LearningRateScale


@dataclass(frozen=True)
class TrialRunner:
    """What the trials of a search share. Without a `loss`, children learn only from their ancestors."""

    searcher: Searcher
    harness: LatencyHarness
    context: ModelContext
    data: Iterable[Any]
    loss: Loss | None
    steps: int
    training: Mapping[str, Any]
    """Further fields of TrainingOptions."""

    def build(self, parent: nn.Module, seed: int, *, sketch: bool = False) -> Child:
        """Build an untrained child. In a `sketch`, only the architecture is right."""

        def apply_morphism(operator: Morphism, graph: Graph, sites: list[MorphSite]) -> nn.Module:
            if sketch:
                return operator.sketch(graph, sites, [self.context.sample.example])
            return operator.fit(graph, sites, self.context.sample, self.context.outputs)

        analyze = partial(
            Graph, example=self.context.example, ignore=self.context.ignore, extra=self.context.extra
        )
        child = Child(parent, analyze, apply_morphism)
        with seeded(seed), torch.no_grad():
            self.searcher.mutate(child, self.harness.model)
        return child

    def train(self, model: nn.Module, teacher: nn.Module | None, seed: int) -> None:
        """Train a child in place, to copy the teacher or, without one, on the labels."""
        if not self.steps:
            return
        options = TrainingOptions(steps=self.steps, seed=seed, **self.training)
        sample, protected = self.context.sample, self.context.graph.protected
        with reseeded(self.data, seed):
            if teacher is not None:
                recover(Trainer(self.data, options, teacher, sample, protected), model, self.context.outputs)
            elif self.loss:
                rate = default_rate(model) * LearningRateScale.of(model, self.data, sample.example).share
                trainer = Trainer(self.data, options, model, protected=protected)
                trainer.train(model, loss=self.loss, rate=rate, train_mode=True, derived=False)

    def size(self, model: nn.Module) -> Size:
        """Count a model's parameters, and its MACs on the example."""
        return Size(sum(p.numel() for p in model.parameters()), count_macs(model, self.harness.example))

    def architecture(self, model: nn.Module) -> str:
        """Return a key that two models share if they run the same ops, and so take the same time."""
        backend, original = self.harness.backend, self.harness.model
        where = backend.name, backend.threads, backend.device(model)
        traces = (record(each, self.harness.example) for each in (original, model))
        ops = [[(op.name, [(v.shape, v.dtype) for v in op.inputs]) for op in trace.steps] for trace in traces]
        return digest_bytes(repr((where, ops)))

    def time(self, model: nn.Module) -> TrialTiming:
        """Time a model in turn with the original."""
        is_original = model is self.harness.model
        artifact = self.harness.original if is_original else self.harness.build(model.eval())
        before, after = self.harness.time_pair(artifact, precise=False)
        low, speedup, high = (1, 1, 1) if is_original else ratio_of(before, after)
        return TrialTiming(milliseconds=1000 * np.median(after), speedup=speedup, low=low, high=high)


@contextmanager
def reseeded(data: Any, seed: int) -> Iterator[None]:
    """Seed a loader's own generator for a while, so that its order does not depend on earlier passes."""
    found = (getattr(owner, "generator", None) for owner in (data, getattr(data, "sampler", None)))
    states = {
        generator: generator.get_state() for generator in found if isinstance(generator, torch.Generator)
    }
    try:
        for generator in states:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)
