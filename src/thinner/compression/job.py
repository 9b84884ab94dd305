"""One run of `compress`: making a candidate model for a share of the cost, or for a speed-up."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import inf
from operator import itemgetter
from pathlib import Path

import torch
from torch import nn

from thinner.backends.harness import LatencyCost, LatencyHarness
from thinner.compression.cross_check import CrossCheck
from thinner.compression.finish import Candidate, Finisher
from thinner.compression.meter import Meter
from thinner.compression.method import StrategyRun
from thinner.compression.notes import notes_on
from thinner.compression.portable import Portable
from thinner.compression.position_gains import time_positions
from thinner.compression.precisions import Rounding, best_of, enough_for
from thinner.compression.resume import SavedConfig
from thinner.compression.shrinker import BuiltModel, Shrinker
from thinner.compression.speedup import SpeedupSearch
from thinner.core.distributed import broadcast
from thinner.core.errors import BudgetError
from thinner.core.resume_file import ResumeFile
from thinner.core.state import clone
from thinner.core.timing import ratio_of
from thinner.distillation.recovery import recover
from thinner.quantization import Precision
from thinner.report import SHORTFALL
from thinner.training import Hook, Trainer, TrainingSummary
from thinner.transforms.config import CompressionConfig, SlicedModel

_REBUILDS = 3
"""A model that is slower than its mock was is built again, with a higher aim, up to so many times."""
_LESS_THAN_CUTS = 0.05
"""A file with no more damage is not repaired for a speed, since cuts that win the time back would do more."""
_OVERSHOOT = 1.15
"""A model that was built again and is so much faster than was asked for is built once more, cut less."""
_NEARLY = 0.93
"""A rounding whose rough timing gave this share of a request is timed with care before anything is cut."""
_THROUGH_ROUNDING = 1 / 4
"""The share of the steps that train a quantized model through its rounding. If nothing was cut, all do."""


@dataclass(frozen=True)
class Job:
    """Makes candidates. Each is chosen and built by the shrinker, refitted, trained, and finished.

    The methods take the `steps` to train for, and a `trial` number that gives each run its own checkpoint.
    """

    shrinker: Shrinker
    harness: LatencyHarness
    trainer: Trainer
    train_on: torch.device | None = None
    strategy: Callable[[int, Path | None], StrategyRun] | None = None
    """Starts a published strategy in place of the allocator, given its steps and its checkpoint."""
    meter: Meter | None = None
    portable: Portable | None = None
    roundings: list[Rounding] = field(default_factory=list)
    """The ways to round the model, if it may be."""
    precisions: Sequence[Precision] = ()
    """All that were allowed."""

    @cached_property
    def search(self) -> SpeedupSearch:
        """What is known of the speed that each share of the cost gives."""
        return SpeedupSearch(self.harness, self.shrinker.floor)

    @property
    def aims_at_time(self) -> bool:
        """Whether the cost is measured time."""
        return isinstance(self.shrinker.cost, LatencyCost)

    def within(self, share: float, steps: int = 0, trial: int = 0, *, check: bool = True) -> Candidate:
        """Return the best model that keeps at most a share of the cost. `check` may try several."""
        if share == 1:
            return self._uncut(steps, trial)
        run = self.strategy(self._in_float(steps), self._checkpoint(trial)) if self.strategy else None
        saved = None if run or self.meter else self._saved_config(share, steps, trial)
        config = saved.load(self.shrinker) if saved else None

        def make(shrinker: Shrinker) -> Candidate:
            build = run.build if run else partial(_build, shrinker, config)
            built, notes = self.meter.meet(build, share, shrinker.floor) if self.meter else (build(share), [])
            return self._refit(built, share, notes)

        is_free = check and not (run or config or self.meter)
        candidate = self.cross_check.best(make, share).candidate if is_free else make(self.shrinker)
        return self._train(candidate, steps, trial, run, saved)

    def draft(self, share: float) -> Candidate:
        """Return a refitted model for a share of the cost, in float, which `finish` completes."""
        build = self.strategy(0, None).build if self.strategy else partial(_build, self.shrinker, None)
        return self._refit(build(share), share)

    def at_speed(self, request: float, steps: int = 0, trial: int = 0) -> Candidate:
        """Return the best model that is so many times as fast as the original."""
        untimed, nearly = list(self.roundings), request * (1 if self.harness.remote_table else _NEARLY)
        while rounding := enough_for(request, untimed) or enough_for(nearly, untimed):
            untimed.remove(rounding)
            candidate, speedup = self._uncut_with(rounding, request)
            if self.harness.remote_table:
                return replace(self._uncut(steps, trial) if steps else candidate, predicted=rounding.speedup)
            if speedup >= SHORTFALL * request:  # the first cut does the most damage for its time
                return self._uncut(steps, trial) if steps else candidate
            self.roundings[self.roundings.index(rounding)] = rounding._replace(speedup=speedup)
        if self.roundings:
            self.round_as(self._rounding_with_cuts(request))
        run = self.strategy(self._in_float(steps), None) if self.strategy else None
        saved = self._saved_config(request, steps, trial)
        if saved and not run and (config := saved.load(self.shrinker)):
            share = self.shrinker.space().share(config)
            refitted = self._refit(_build(self.shrinker, config, share), share)
        else:
            refitted, finished = self._fast_enough(request, run)
            if not run and (uncut := self._uncut_if_better(request, finished)):
                return self._uncut(steps, trial) if steps else uncut
        if steps:
            finished = self._train(refitted, steps, trial, run, saved)
        predicted = self.search.predicted(finished.share) if self.harness.remote_table else None
        return replace(finished, predicted=predicted)

    def round_as(self, rounding: Rounding) -> None:
        """Build and time the next models with this rounding."""
        rounding.apply_to(self.harness)
        self.search.rescale(rounding.speedup)

    def safer_roundings(self) -> Iterator[None]:
        """Yield with the present rounding, and then with each one that does less damage."""
        yield
        safer = self.roundings[: self.roundings.index(best_of(self.roundings))] if self.roundings else []
        for rounding in reversed(safer):
            rounding.apply_to(self.harness)
            yield

    def time_positions(self, shrinker: Shrinker, share: float) -> bool:
        """Correct the cost of fewer positions by the clock, if time is the aim. Return whether it changed."""
        known = len(shrinker.parts.gains)
        if self.aims_at_time and not (self.harness.remote_table or self.strategy):
            time_positions(shrinker, self.search, share)
        return len(shrinker.parts.gains) > known

    def time(self, candidate: Candidate, wanted: float = 0.0) -> tuple[Candidate, float]:
        """Return a candidate with its times, and its speed-up. A near miss of `wanted` is timed again."""
        times = self.harness.time_for(candidate.artifact or self.harness.build(candidate.model), wanted)
        return replace(candidate, times=times), ratio_of(*times)[1]

    def _rounding_with_cuts(self, request: float) -> Rounding:
        """Return the rounding of least damage, together with the cuts that a speed-up then needs."""
        search, data = self.search, self.harness.options.calibration
        fastest, *slower = sorted(self.roundings, key=lambda rounding: -rounding.speedup)
        best, least = fastest, inf
        for rounding in (fastest, *slower) if slower else ():
            needed = request * search.uncut / rounding.speedup
            if search.predicted(search.floor) < needed:
                break
            share = search.share_for(needed)
            cuts = self.shrinker.choose(share).total_damage / data.predictions if data and share < 1 else 0
            if cuts >= least:  # and the slower ones need yet more
                break
            if rounding.damage + cuts < least:
                best, least = rounding, rounding.damage + cuts
        return best

    def _uncut_if_better(self, request: float, cut: Candidate) -> Candidate | None:
        """Return a rounding that is fast enough by itself, if the cuts did more damage than was predicted."""
        lost, options = _simulated_damage(cut), self.harness.options
        better = [each for each in self.roundings if each.speedup >= request and each.damage < lost]
        if not better or self.harness.remote_table:
            return None
        uncut, speedup = self._uncut_with(min(better, key=lambda rounding: rounding.damage), request)
        if speedup >= SHORTFALL * request and _simulated_damage(uncut) < lost:
            return uncut
        self.harness.options = options
        return None

    def _uncut_with(self, rounding: Rounding, request: float) -> tuple[Candidate, float]:
        rounding.apply_to(self.harness)
        options = self.harness.options
        self.harness.options = replace(options, tolerance=max(options.tolerance, _LESS_THAN_CUTS))
        return self.time(self._uncut(), SHORTFALL * request)

    def _uncut(self, steps: int = 0, trial: int = 0) -> Candidate:
        return self.finish(Candidate(clone(self.shrinker.graph.model), 1.0), steps, trial)

    def _in_float(self, steps: int) -> int:
        """Return how many of the steps come before those through the rounding."""
        precision = self.harness.precision
        can_train = precision and not precision.is_float and self.harness.backend.trains_quantized
        return steps - int(_THROUGH_ROUNDING * steps) if can_train else steps

    def _fast_enough(self, request: float, run: StrategyRun | None) -> tuple[Candidate, Candidate]:
        """Return a refitted model and its finished form. The search times mocks, and then this is timed."""
        aim, shrinker = request, self.shrinker
        tries: list[tuple[float, Candidate, Candidate]] = []

        def make(shrinker: Shrinker) -> Candidate:
            self.time_positions(shrinker, self.search.share_for(aim))
            space = shrinker.space()
            sliced = self.search.search(aim, partial(_slice, shrinker), space)
            share = space.share(sliced.config)
            return self._refit(run.build(share) if run else shrinker.build(sliced), share)

        for _ in range(_REBUILDS):
            try:
                if tries or run:
                    refitted = make(shrinker)
                else:
                    shrinker, refitted = self.cross_check.best(make, self.search.share_for(aim))
            except BudgetError:
                if not tries:
                    raise
                break
            finished, speedup = self.time(self.finish(refitted), _met(request))
            tries.append((speedup, refitted, finished))
            overshoots = len(tries) > 1 and speedup > request * _OVERSHOOT
            if self.harness.remote_table or (speedup >= _met(request) and not overshoots):
                break
            aim *= (request / speedup) ** (0.5 if overshoots else 1)
        enough = [found for found in tries if found[0] >= _met(request)]
        _, refitted, finished = min(enough, key=itemgetter(0)) if enough else max(tries, key=itemgetter(0))
        return refitted, finished

    @cached_property
    def cross_check(self) -> CrossCheck:
        """What is known of how far the predicted damages hold."""
        assert self.harness.options.calibration
        return CrossCheck(self.shrinker, self.harness.options.calibration)

    def _refit(self, built: BuiltModel, share: float, more_notes: Sequence[str] = ()) -> Candidate:
        model, agreement, notes, of_weights = self.shrinker.refit_if_better(built)
        notes = [*notes, *notes_on(built, self.shrinker, share), *more_notes]
        return Candidate(model, share, built.config, agreement, notes, of_weights)

    def _train(
        self, candidate: Candidate, steps: int, trial: int, run: StrategyRun | None, saved: SavedConfig | None
    ) -> Candidate:
        """Train a candidate in float and then through its rounding, and finish it."""
        rounded = steps - self._in_float(steps)
        if run and run.spent:
            candidate.notes.append(f"Of the {steps:,} steps, the method's search took {run.spent:,}.")
            steps -= run.spent
        if saved:
            saved.save(candidate.config)
        recovery, checkpoint = (
            partial(self._recover, candidate.config, bool(rounded) and not run),
            self._checkpoint(trial),
        )
        if run:
            training = run.finish(recovery, candidate.model, steps - rounded, checkpoint)
        else:
            training = recovery(candidate.model, steps - rounded, checkpoint) if steps else None
        trained = replace(candidate, training=training, agreement=None) if training else candidate
        finished = self.finish(trained, rounded, trial)
        if saved:
            saved.file.remove()
        if checkpoint and rounded and not self.trainer.options.keep_checkpoint:
            ResumeFile(checkpoint, "a checkpoint").remove()
        return finished

    def _recover(
        self,
        config: CompressionConfig,
        keep_checkpoint: bool,
        model: nn.Module,
        steps: int,
        checkpoint: Path | None,
        hooks: Sequence[Hook] = (),
    ) -> TrainingSummary:
        """Train a model in place to copy the original, with whatever its transforms need to stay in place."""
        transforms = self.shrinker.parts.in_order(config.options)
        hooks = [*hooks, *(hook for each in transforms for hook in each.recovery_hooks(config[each.name]))]
        soft_weight = next((each.soft_weight for each in transforms if each.soft_weight), None)
        positions = self.shrinker.parts.of_positions(config.options)
        return recover(
            self._trainer(steps, checkpoint, keep_checkpoint),
            model,
            self.shrinker.outputs,
            hooks,
            soft_weight=soft_weight,
            by_positions=config.damage_by(positions) / (config.total_damage or 1),
            refitted=self.shrinker.refit and not self.strategy,
        )

    def finish(self, candidate: Candidate, steps: int = 0, trial: int = 0) -> Candidate:
        """Give a model the form in which it will be served. Any steps train it through its rounding."""
        finisher = Finisher(self.harness, self.shrinker.outputs, self.aims_at_time, self.portable)
        return finisher.finish(candidate, self._trainer(steps, self._checkpoint(trial)) if steps else None)

    def _trainer(self, steps: int, checkpoint: Path | None, keep: bool = False) -> Trainer:
        keep = keep or self.trainer.options.keep_checkpoint
        return self.trainer.with_options(steps=steps, checkpoint=checkpoint, keep_checkpoint=keep).on(
            self.train_on
        )

    def _checkpoint(self, trial: int) -> Path | None:
        path = self.trainer.options.checkpoint
        if not path:
            return None
        return Path(f"{path}.{trial}") if trial else Path(path)

    def _saved_config(self, budget: float, steps: int, trial: int) -> SavedConfig | None:
        checkpoint = self._checkpoint(trial)
        return SavedConfig(checkpoint, budget, self.harness) if checkpoint and steps else None


def _slice(shrinker: Shrinker, share: float) -> SlicedModel:
    return shrinker.slice(partial(shrinker.choose, share) if share < 1 else CompressionConfig)


def _build(shrinker: Shrinker, config: CompressionConfig | None, share: float) -> BuiltModel:
    """Build the config of an interrupted run or, without one, the best for a share of the cost."""
    if config:
        return shrinker.build(shrinker.slice(lambda: config))
    return shrinker.build(_slice(shrinker, share), share)


def _simulated_damage(candidate: Candidate) -> float:
    return broadcast((candidate.artifact and candidate.artifact.simulated_damage) or 0.0)


def _met(request: float) -> float:
    """Return the measured speed-up from which a finished model is not made again."""
    return (1 + SHORTFALL) / 2 * request
