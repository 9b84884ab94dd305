"""The loop of a search: propose a generation, share it among the processes, and keep what comes of it."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import nn

from thinner.calibration.metrics import Evaluator
from thinner.core import distributed
from thinner.core.errors import ThinnerError, brief
from thinner.core.state import clone
from thinner.graph.edits import plan_of
from thinner.graph.edits.limits import check_limits
from thinner.search.journal import SearchJournal
from thinner.search.trial_runner import TrialRunner
from thinner.search.trials import ChildProposal, SearchTrial, Size

log = logging.getLogger(__name__)

_PATIENCE = 8
"""A search gives up if its first so many trials all fail."""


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
