"""The loop of a search: propose a generation, then build, train, score and time each child."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from thinner.backends.harness import LatencyHarness
from thinner.calibration.context import ModelContext
from thinner.calibration.metrics import Evaluator
from thinner.core import distributed
from thinner.core.digests import digest_bytes
from thinner.core.errors import ThinnerError, brief
from thinner.core.state import clone, seeded
from thinner.core.timing import ratio_of
from thinner.distillation.recovery import recover
from thinner.graph import Graph, record
from thinner.graph.costs import count_macs
from thinner.graph.edits import plan_of
from thinner.graph.edits.limits import check_limits
from thinner.morphism.base import Morphism, MorphSite
from thinner.search.journal import SearchJournal
from thinner.search.searcher import Child, ChildProposal, Searcher, SearchTrial, Size, TrialTiming
from thinner.training import Trainer, TrainingOptions
from thinner.training.labels import Loss
from thinner.training.optimizer import default_rate
from thinner.training.trainer import LearningRateScale

log = logging.getLogger(__name__)

_PATIENCE = 8
"""A search gives up if its first so many trials all fail."""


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
        context = self.context

        def apply_morphism(operator: Morphism, graph: Graph, sites: list[MorphSite]) -> nn.Module:
            if sketch:
                return operator.sketch(graph, sites, [context.sample.example])
            return operator.fit(graph, sites, context.sample, context.outputs)

        analyze = partial(Graph, example=context.example, ignore=context.ignore, extra=context.extra)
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


@dataclass
class Generations:
    """The state of a search. A generation depends on the seed and earlier trials, not on the process."""

    runner: TrialRunner
    evaluator: Evaluator
    journal: SearchJournal
    trials: dict[int, SearchTrial]
    save: Callable[[nn.Module, Path], None]
    seed: int

    def run(self, most: float, deadline: float) -> list[SearchTrial]:
        """Run up to trial number `most`, start none after the deadline, and return all trials in order."""
        journal = self.journal
        if 0 not in self.trials:
            self.trials[0] = distributed.spread(self._record_original, [0])[0]
        self._time()
        while (waiting := self._waiting(most)) or len(journal.proposals) < most:
            if distributed.broadcast(time.monotonic() >= deadline):
                break
            if not waiting:
                sound = [trial for trial in self._in_order() if not trial.error]
                generator = np.random.default_rng([self.seed, len(journal.proposals)])
                journal.extend(self.runner.searcher.propose(sound, self._sizes, generator))
                continue
            ended = distributed.spread(
                lambda n: self._try(n) if time.monotonic() < deadline else None, waiting
            )
            self.trials |= {trial.number: trial for trial in ended if trial}
            self._time()
            self._check_some_succeed(_PATIENCE)
        self._check_some_succeed(1)
        return self._in_order()

    def _in_order(self) -> list[SearchTrial]:
        return [self.trials[number] for number in sorted(self.trials)]

    def _waiting(self, most: float) -> list[int]:
        return [n for n in range(1, len(self.journal.proposals) + 1) if n <= most and n not in self.trials]

    def _check_some_succeed(self, least: int) -> None:
        _, *children = self._in_order()
        if len(children) >= least and all(trial.error for trial in children):
            raise ThinnerError(
                f"All {len(children)} trials failed, the first with {children[0].error.rstrip('.')}. "
                "Fix that, and run the search again."
            )

    def _model(self, number: int) -> nn.Module:
        original = self.runner.harness.model
        return self.journal.load(number, original).eval() if number else clone(original)

    def _sizes(self, proposals: Sequence[ChildProposal]) -> list[Size | None]:
        def size(proposal: ChildProposal) -> Size | None:
            parent = self._model(proposal.parent)
            with suppress(Exception):
                return self.runner.size(self.runner.build(parent, proposal.seed, sketch=True).model)
            return None

        return distributed.spread(size, proposals)

    def _try(self, number: int) -> SearchTrial:
        """Run one trial. An error of the child is recorded in it, and one of the journal ends the search."""
        started = time.monotonic()
        parent, seed = self.journal.proposals[number - 1]
        trial, best = SearchTrial(number=number, parent=parent), self._best_of_line(parent)
        model, teacher = self._model(parent), self._model(best)
        try:
            child = self.runner.build(model, seed)
            trial.changes = child.changes
            self.runner.train(child.model, None if child.exact and best == parent else teacher, seed)
            self._measure(trial, child.model)
        except Exception as error:
            trial.error = brief(error)
        else:
            self.save(child.model, self.journal.path(number))
        trial.seconds = time.monotonic() - started
        self.journal.record(trial)
        log.info(f"Trial {number}: {trial.error or f'{trial.score}, {trial.size.parameters:,} parameters'}")
        return trial

    def _record_original(self, number: int) -> SearchTrial:
        trial, model = SearchTrial(number=number), self._model(number)
        self._measure(trial, model)
        self.save(model, self.journal.path(number))
        self.journal.record(trial)
        return trial

    def _measure(self, trial: SearchTrial, model: nn.Module) -> None:
        score = self.evaluator.score(model)
        if not math.isfinite(score.value):
            raise ThinnerError(f"Its {score.name} is {score.value}.")
        check_limits(plan_of(model))
        trial.score, trial.size = score, self.runner.size(model)
        trial.architecture = self.runner.architecture(model)

    def _best_of_line(self, number: int) -> int:
        """Return the best-scoring of a trial and its ancestors, and of equals the latest."""
        line = [self.trials[number]]
        while (parent := line[-1].parent) is not None:
            line.append(self.trials[parent])
        return min(line, key=lambda trial: trial.loss).number

    def _time(self) -> None:
        """Time the architectures that the table lacks, in the main process while the others wait."""
        untimed = [trial for trial in self._in_order() if not (trial.timing or trial.error)]
        self.trials |= {trial.number: trial for trial in distributed.spread(self._timed, [untimed])[0]}

    def _timed(self, trials: list[SearchTrial]) -> list[SearchTrial]:
        for trial in trials:
            if trial.architecture not in self.journal.times:
                model = self._model(trial.number) if trial.number else self.runner.harness.model
                try:
                    timing = self.runner.time(model)
                except Exception as error:  # the runtime cannot run it
                    if not trial.number:
                        raise
                    trial.error = brief(error)
                else:
                    self.journal.record_time(trial.architecture, timing)
            trial.timing = self.journal.times.get(trial.architecture)
            self.journal.record(trial)
        return trials
