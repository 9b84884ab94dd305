"""One run of `compress`: making a candidate model for a share of the cost, a speed-up or a largest drop."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from math import inf
from pathlib import Path

import torch
from torch import nn

from thinner.backends import Artifact
from thinner.backends.harness import LatencyCost, LatencyHarness
from thinner.calibration.agreement import Agreement
from thinner.calibration.metrics import Evaluator, Score
from thinner.compression.meter import Meter
from thinner.compression.method import StrategyRun
from thinner.compression.notes import notes_on
from thinner.compression.portable import Portable
from thinner.compression.precisions import PRICE, Rounding, best_at
from thinner.compression.resume import SavedConfig
from thinner.compression.shrinker import BuiltModel, Shrinker
from thinner.compression.speedup import SpeedupSearch
from thinner.core.distributed import broadcast
from thinner.core.errors import BudgetError, PrecisionError
from thinner.core.state import clone
from thinner.core.timing import Times, ratio_of
from thinner.distillation.recovery import recover, recover_rounded
from thinner.report import NOTICEABLE, SHORTFALL
from thinner.training import Hook, Trainer, TrainingSummary
from thinner.transforms.config import CompressionConfig, SlicedModel

_RESOLUTION = 0.04
"""A bisection ends when the sizes that pass and fail are within this share of each other."""
_TRAINED_TRIALS, _TRAINED_REACH = 3, 0.4
"""With steps, so many more sizes are tried, down to this share of the size that passed without."""
_REBUILDS = 3
"""A model that is slower than its mock was is built again, with a higher aim, up to so many times."""
_SLIGHT = 0.03
"""If a rounding with no more than this damage gives the speed, nothing is cut."""
_THROUGH_ROUNDING = 1 / 4
"""The share of the steps that train a quantized model through its rounding. If nothing was cut, all do."""


@dataclass(frozen=True)
class Candidate:
    """A model that meets a budget, with what the report will say of it."""

    model: nn.Module
    share: float
    config: CompressionConfig = field(default_factory=CompressionConfig)
    agreement: Agreement | None = None
    notes: list[str] = field(default_factory=list)
    training: TrainingSummary | None = None
    score: Score | None = None
    artifact: Artifact | None = None
    """What the back end made of the model, if that is what will be shipped."""
    times: Times | None = None
    """The original's times and this candidate's."""
    names: dict[str, str] = field(default_factory=dict)
    """What each module of the original that is still there is now called."""
    predicted: float | None = None
    """The speed-up on another machine, by its table."""

    @property
    def served(self) -> nn.Module:
        """The module that gives the outputs that will be served."""
        return self.artifact.model if self.artifact else self.model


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

    @cached_property
    def search(self) -> SpeedupSearch:
        """What is known of the speed that each share of the cost gives."""
        return SpeedupSearch(self.harness, self.shrinker.floor)

    @property
    def aims_at_time(self) -> bool:
        """Whether the cost is measured time."""
        return isinstance(self.shrinker.cost, LatencyCost)

    def within(self, share: float, steps: int = 0, trial: int = 0) -> Candidate:
        """Return the best model that keeps at most a share of the cost."""
        if share == 1:
            return self._uncut(steps, trial)
        steps, rounded_steps = self._split(steps)
        run = self.strategy(steps, self._checkpoint(trial)) if self.strategy else None
        saved = None if run or self.meter else self._saved_config(share, steps, trial)
        build = run.build if run else partial(self._build, saved.load(self.shrinker) if saved else None)
        built, notes = (
            self.meter.meet(build, share, self.shrinker.floor) if self.meter else (build(share), [])
        )
        candidate = self._refit(built, share)
        candidate.notes.extend(notes)
        return self._finish(self._train(candidate, steps, trial, run, saved), rounded_steps, trial)

    def rounding_for(self, request: float) -> Rounding | None:
        """Return a rounding that gives a speed-up by itself with slight damage, if there is one."""
        enough = [each for each in self.roundings if each.speedup >= request and each.damage <= _SLIGHT]
        return best_at(PRICE / 10, enough) if enough else None

    def at_speed(self, request: float, steps: int = 0, trial: int = 0) -> Candidate:
        """Return the best model that is so many times as fast as the original."""
        while rounding := self.rounding_for(request):
            self.harness.round_to(rounding.precision, rounding.floats)
            candidate, speedup = self._time(self._uncut())
            if self.harness.remote_table:
                return replace(self._uncut(steps, trial) if steps else candidate, predicted=rounding.speedup)
            if speedup >= _met(request):
                return self._uncut(steps, trial) if steps else candidate
            self.roundings[self.roundings.index(rounding)] = rounding._replace(speedup=speedup)
        if self.roundings:
            self.round_as(min(self.roundings, key=partial(self._damage_with_cuts, request)))
        steps, rounded_steps = self._split(steps)
        run = self.strategy(steps, None) if self.strategy else None
        saved = self._saved_config(request, steps, trial)
        if saved and not run and (config := saved.load(self.shrinker)):
            share = self.shrinker.space().share(config)
            refitted = self._refit(self._build(config, share), share)
        else:
            refitted, finished = self._fast_enough(request, run)
        if steps:
            finished = self._finish(self._train(refitted, steps, trial, run, saved), rounded_steps, trial)
        predicted = self.search.predicted(finished.share) if self.harness.remote_table else None
        return replace(finished, predicted=predicted)

    def round_as(self, rounding: Rounding) -> None:
        """Build and time the next models with this rounding."""
        self.harness.round_to(rounding.precision, rounding.floats)
        self.search.rescale(rounding.speedup)

    def within_drop(
        self, evaluator: Evaluator, before: Score, max_drop: float, steps: int, budget_number: int = 0
    ) -> Candidate:
        """Bisect for the cheapest model whose score drops by at most `max_drop`. Trials share the steps."""
        best: Candidate | None = None
        low, high = self.shrinker.floor, 1.0

        def attempt(share: float, steps: int = 0, trial: int = 0) -> None:
            nonlocal best, low, high
            try:
                candidate = self.within(share, steps, trial)
            except BudgetError:
                low = share
                return
            score = broadcast(evaluator.score(candidate.served))
            if score.drop_from(before) <= max_drop + 1e-9:
                best, high = replace(candidate, score=score), share
            else:
                low = share

        while high - low > max(_RESOLUTION * high, 0.002):
            attempt((low + high) / 2)
        low, trials = max(self.shrinker.floor, _TRAINED_REACH * high), min(_TRAINED_TRIALS, steps)
        for trial in range(trials):
            attempt((low + high) / 2, len(range(trial, steps, trials)), budget_number * trials + trial)
        if not best and self.harness.ships_artifact:
            attempt(1)
        for rounding in reversed(
            [each for each in self.roundings if each.damage < best_at(PRICE, self.roundings).damage]
        ):
            if not best:
                self.harness.round_to(rounding.precision, rounding.floats)
                attempt(1)
        if not best:
            raise BudgetError(
                f"No smaller model stays within max_drop={max_drop:g} of the original's {before}. "
                f"Allow a larger drop, or give it {'more steps' if steps else 'steps='} to recover in."
            )
        if not self.aims_at_time or self.harness.remote_table:
            return best
        best, speedup = self._time(best)
        if speedup <= 1:
            raise BudgetError(
                f"No faster model stays within max_drop={max_drop:g}: the best runs at {speedup:.2f}x in "
                f"{self.harness.backend.name}. Allow a larger drop, or try a larger example or another "
                "runtime."
            )
        return best

    def _damage_with_cuts(self, request: float, rounding: Rounding) -> tuple[float, float]:
        """Return the damage of a rounding and of the cuts that a speed-up then needs, and a tie-breaker."""
        needed = request * self.search.uncut / rounding.speedup
        if self.search.predicted(self.search.floor) < needed:
            return inf, -rounding.speedup
        share, data = self.search.share_for(needed), self.harness.options.calibration
        cuts = self.shrinker.choose(share).total_damage / data.predictions if data and share < 1 else 0
        return rounding.damage + cuts, 0

    def _uncut(self, steps: int = 0, trial: int = 0) -> Candidate:
        return self._finish(Candidate(clone(self.shrinker.graph.model), 1.0), steps, trial)

    def _split(self, steps: int) -> tuple[int, int]:
        """Return the steps in float, and those through the rounding."""
        precision = self.harness.precision
        can_train = precision and not precision.is_float and self.harness.backend.trains_quantized
        rounded = int(_THROUGH_ROUNDING * steps) if can_train else 0
        return steps - rounded, rounded

    def _fast_enough(self, request: float, run: StrategyRun | None) -> tuple[Candidate, Candidate]:
        """Return a refitted model and its finished form. The search times mocks, and then this is timed."""
        space, aim = self.shrinker.space(), request
        tries: list[tuple[float, Candidate, Candidate]] = []
        for _ in range(_REBUILDS):
            try:
                sliced = self.search.search(aim, self._slice, space)
                share = space.share(sliced.config)
                built = run.build(share) if run else self.shrinker.build(sliced)
            except BudgetError:
                if not tries:
                    raise
                break
            refitted = self._refit(built, share)
            finished, speedup = self._time(self._finish(refitted))
            tries.append((speedup, refitted, finished))
            if self.harness.remote_table or speedup >= _met(request):
                break
            aim *= request / speedup
        _, refitted, finished = max(tries, key=lambda found: found[0])
        return refitted, finished

    def _slice(self, share: float) -> SlicedModel:
        return self.shrinker.slice(partial(self.shrinker.choose, share) if share < 1 else CompressionConfig)

    def _build(self, config: CompressionConfig | None, share: float) -> BuiltModel:
        """Build the config of an interrupted run or, without one, the best for a share of the cost."""
        if config:
            return self.shrinker.build(self.shrinker.slice(lambda: config))
        return self.shrinker.build(self._slice(share), share)

    def _refit(self, built: BuiltModel, share: float) -> Candidate:
        model, agreement, notes = self.shrinker.refit_if_better(built)
        return Candidate(model, share, built.config, agreement, notes + notes_on(built, self.shrinker, share))

    def _train(
        self, candidate: Candidate, steps: int, trial: int, run: StrategyRun | None, saved: SavedConfig | None
    ) -> Candidate:
        if run and run.spent:
            candidate.notes.append(f"Of the {steps:,} steps, the method's search took {run.spent:,}.")
            steps -= run.spent
        if saved:
            saved.save(candidate.config)
        recovery, checkpoint = partial(self._recover, candidate.config), self._checkpoint(trial)
        if run:
            training = run.finish(recovery, candidate.model, steps, checkpoint)
        else:
            training = recovery(candidate.model, steps, checkpoint) if steps else None
        if saved:
            saved.file.remove()
        return replace(candidate, training=training, agreement=None) if training else candidate

    def _recover(
        self,
        config: CompressionConfig,
        model: nn.Module,
        steps: int,
        checkpoint: Path | None,
        hooks: Sequence[Hook] = (),
    ) -> TrainingSummary:
        """Train a model in place to copy the original, with whatever its transforms need to stay in place."""
        transforms = self.shrinker.parts.in_order(config.options)
        hooks = [*hooks, *(hook for each in transforms for hook in each.recovery_hooks(config[each.name]))]
        soft_weight = next((each.soft_weight for each in transforms if each.soft_weight), None)
        trainer = self.trainer.with_options(steps=steps, checkpoint=checkpoint).on(self.train_on)
        return recover(trainer, model, self.shrinker.outputs, hooks, soft_weight=soft_weight)

    def _finish(self, candidate: Candidate, steps: int = 0, trial: int = 0) -> Candidate:
        """Make a model portable or fold its norms, and build its artifact if that is what will be shipped."""
        damage = candidate.agreement.damage if candidate.agreement else 0.0
        model, names = candidate.model, {name: name for name, _ in candidate.model.named_modules()}
        if self.portable:
            model, names = self.portable.restated(model, candidate.config)
        elif self.aims_at_time:
            model = self.harness.prepare(model)
        agreement = candidate.agreement if model is candidate.model else None
        candidate = replace(candidate, model=model, names=names, agreement=agreement)
        if not self.harness.ships_artifact:
            return candidate
        summaries = [candidate.training] if candidate.training else []

        def train(simulation: nn.Module) -> None:
            trainer = self.trainer.with_options(steps=steps, checkpoint=self._checkpoint(trial))
            summaries.append(recover_rounded(trainer.on(self.train_on), simulation, self.shrinker.outputs))

        floats = self._renamed(self.harness.options.floats, names)
        artifact = self.harness.build(model, floats=floats, damage=damage, train=train if steps else None)
        candidate = replace(
            candidate, training=reduce(TrainingSummary.then, summaries) if summaries else None
        )
        if artifact.repaired and self.aims_at_time and not self.harness.remote_table:
            self._check_gain(model, artifact)
        return replace(candidate, artifact=artifact, agreement=None)

    def _renamed(self, layers: Collection[str], names: dict[str, str]) -> list[str]:
        """Follow layers of the original into a model whose blocks may have been numbered anew."""
        modules = dict(self.shrinker.graph.model.named_modules())
        split = (layer.partition("/") for layer in sorted(layers))
        return [names.get(m, m) + mark + op for m, mark, op in split if m in names or m not in modules]

    def _check_gain(self, model: nn.Module, artifact: Artifact) -> None:
        """Give up a quantized file that had to leave so much in float that it gains nothing."""
        in_float = self.harness.in_float().build(model, mock=True)
        ours, theirs = (
            ratio_of(*self.harness.time_pair(each, precise=False))[1] for each in (artifact, in_float)
        )
        if ours < NOTICEABLE * theirs:
            raise PrecisionError(
                f"{artifact.precision} keeps this model's answers only with parts left in float, and then "
                f"runs at {ours / theirs:.2f}x the speed of float."
            )

    def _time(self, candidate: Candidate) -> tuple[Candidate, float]:
        times = self.harness.time_pair(candidate.artifact or self.harness.build(candidate.model))
        return replace(candidate, times=times), ratio_of(*times)[1]

    def _checkpoint(self, trial: int) -> Path | None:
        path = self.trainer.options.checkpoint
        if not path:
            return None
        return Path(f"{path}.{trial}") if trial else Path(path)

    def _saved_config(self, budget: float, steps: int, trial: int) -> SavedConfig | None:
        checkpoint = self._checkpoint(trial)
        return SavedConfig(checkpoint, budget, self.harness) if checkpoint and steps else None


def _met(request: float) -> float:
    """Return the measured speed-up from which a finished model is not made again."""
    return (1 + SHORTFALL) / 2 * request
