"""One run of `compress`: making a candidate for a budget, and searching among candidates."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from torch import nn

from thinner.backends import Artifact
from thinner.backends.harness import LatencyHarness
from thinner.backends.latency_cost import LatencyCost
from thinner.calibration.agreement import Agreement
from thinner.calibration.metrics import Evaluator, Score
from thinner.compression.config import CompressionConfig
from thinner.compression.float_layers import layers_to_spare
from thinner.compression.notes import notes_on, parts_of
from thinner.compression.portable import Portable
from thinner.compression.refit import refit_if_better
from thinner.compression.resume import SavedDesign
from thinner.compression.shrinker import Shrinker, Shrunk
from thinner.compression.sliced import SlicedModel
from thinner.compression.speedup import SpeedupSearch
from thinner.core.distributed import broadcast
from thinner.core.errors import BudgetError, PrecisionError
from thinner.core.state import clone
from thinner.core.timing import Times, ratio_of
from thinner.report import NOTICEABLE, SHORTFALL, Part
from thinner.strategies import Meter, Search
from thinner.training import TrainingSummary

_RESOLUTION = 0.04
"""A search ends when the sizes that pass and fail are within this share of each other."""
_TRAINED_TRIALS, _TRAINED_REACH = 3, 0.4
"""With steps, so many more sizes are tried, down to this share of the size that passed without."""
_REBUILDS, _READINGS = 3, 8


@dataclass(frozen=True)
class Candidate:
    """A model that meets a budget, with what the report will say of it."""

    model: nn.Module
    share: float
    agreement: Agreement | None = None
    parts: list[Part] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    training: TrainingSummary | None = None
    score: Score | None = None
    artifact: Artifact | None = None
    """What the back end made of it, if that is what will be shipped."""
    times: Times | None = None
    """The original's and this one's."""
    design: CompressionConfig = field(default_factory=CompressionConfig)
    names: dict[str, str] = field(default_factory=dict)
    """What each module of the original that is still there is now called."""

    @property
    def scored(self) -> nn.Module:
        """What gives the outputs that will be served."""
        return self.artifact.model if self.artifact else self.model


@dataclass(frozen=True)
class Job:
    """`recover(model, steps, checkpoint)` trains a model in place.

    `strategy(steps, checkpoint)` sets up a search. Each `trial` that trains has a checkpoint of its own.
    """

    shrinker: Shrinker
    harness: LatencyHarness
    recover: Callable[..., TrainingSummary]
    checkpoint: Path | None = None
    strategy: Callable[..., Search] | None = None
    meter: Meter | None = None
    portable: Portable | None = None

    def within(self, share: float, steps: int = 0, trial: int = 0) -> Candidate:
        """The best model that keeps a share of the cost."""
        self._spare(share)
        if share == 1:
            return self._finished(Candidate(clone(self.shrinker.graph.model), share))
        search = self.strategy(steps, self._checkpoint(trial)) if self.strategy else None
        saved = None if search or self.meter else self._saved(share, steps, trial)
        planned = partial(self._planned, saved.load(self.shrinker.menu) if saved else None)
        shrunk, notes = self._metered(search.make if search else planned, share)
        found = self._refitted(shrunk, share)
        found.notes.extend(notes)
        return self._finished(self._trained(found, steps, trial, search, saved))

    def at_speed(self, pace: SpeedupSearch, request: float, steps: int = 0, trial: int = 0) -> Candidate:
        """The best model that is so much faster."""
        self._spare(pace.share_for(request))
        if self.harness.precision:
            pace.leave_in_float(self.harness.floats, self._outline(1), self.shrinker.space())
            pace.floor = self.shrinker.space(self.shrinker.grains[-1]).floor()
        search = self.strategy(steps) if self.strategy else None
        saved = self._saved(request, steps, trial)
        if saved and not search and (design := saved.load(self.shrinker.menu)):
            share = self.shrinker.space().share(design)
            fitted = self._refitted(self._planned(design, share), share)
        else:
            fitted, finished = self._fast_enough(pace, request, search)
            if not steps:
                return finished
        return self._finished(self._trained(fitted, steps, trial, search, saved))

    def within_drop(
        self, evaluator: Evaluator, before: Score, max_drop: float, steps: int, budget: int = 0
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
            score = broadcast(evaluator.score(candidate.scored))
            if score.drop_from(before) <= max_drop + 1e-9:
                best, high = replace(candidate, score=score), share
            else:
                low = share

        while high - low > max(_RESOLUTION * high, 0.002):
            attempt((low + high) / 2)
        low = max(self.shrinker.floor, _TRAINED_REACH * high)
        for trial in range(trials := min(_TRAINED_TRIALS, steps)):
            attempt((low + high) / 2, steps // trials + (trial < steps % trials), budget * trials + trial)
        if not best and self.harness.precision:
            attempt(1)
        if not best:
            raise BudgetError(
                f"No smaller model stays within max_drop={max_drop:g} of the original's {before}. "
                f"Allow a larger drop, or give it {'more steps' if steps else 'steps='} to recover in."
            )
        if not isinstance(self.shrinker.cost, LatencyCost) or self.harness.remote_table:
            return best
        best, speedup = self._raced(best)
        if speedup <= 1:
            raise BudgetError(
                f"No faster model stays within max_drop={max_drop:g}: the best runs at {speedup:.2f}x in "
                f"{self.harness.backend.name}. Allow a larger drop, or try a larger example or another "
                "runtime."
            )
        return best

    def _fast_enough(
        self, pace: SpeedupSearch, request: float, search: Search | None
    ) -> tuple[Candidate, Candidate]:
        """A fitted model and its finished form. Mocks are timed in the search, and then the model itself."""
        space, aim, tries = self.shrinker.space(), request, list[tuple[float, Candidate, Candidate]]()
        for _ in range(_REBUILDS):
            try:
                outline = pace.search(aim, partial(self._outline, whole=pace.whole), space)
                share = space.share(outline.design)
                shrunk = search.make(share) if search else self.shrinker.build(outline)
            except BudgetError:
                if not tries:
                    raise
                break
            finished, speedup = self._raced(self._finished(fitted := self._refitted(shrunk, share)))
            tries.append((speedup, fitted, finished))
            if self.harness.remote_table or speedup >= (1 + SHORTFALL) / 2 * request:
                break
            aim *= request / speedup
        return max(tries, key=lambda found: found[0])[1:]

    def _raced(self, found: Candidate) -> tuple[Candidate, float]:
        times = self.harness.time_pair(found.artifact or self.harness.build(found.model))
        return replace(found, times=times), ratio_of(*times)[1]

    def _checkpoint(self, trial: int) -> Path | None:
        return Path(f"{self.checkpoint}.{trial}") if self.checkpoint and trial else self.checkpoint

    def _saved(self, request: float, steps: int, trial: int) -> SavedDesign | None:
        checkpoint = self._checkpoint(trial)
        return SavedDesign(checkpoint, request, self.harness) if checkpoint and steps else None

    def _planned(self, design: CompressionConfig | None, share: float) -> Shrunk:
        if design:
            return self.shrinker.build(self.shrinker.outline(lambda: design))
        return self.shrinker.build(self._outline(share), share)

    def _metered(self, make: Callable[[float], Shrunk], share: float) -> tuple[Shrunk, list[str]]:
        """The model for a share, and what a meter, which has the last word, read of it."""
        if not self.meter:
            return make(share), []
        aim, floor = share, self.shrinker.floor
        for attempt in range(_READINGS):
            if (read := self.meter.share((shrunk := make(aim)).model)) <= share:
                whole = self.meter.whole
                return shrunk, [
                    f"Energy is by your meter: {read * whole:.4g} J, {read:.1%} of {whole:.4g} J."
                ]
            if aim <= floor:
                break
            aim = max(floor, aim - (read - share) - 0.002 * 2**attempt)
        raise BudgetError(
            f"energy={share:g} cannot be met: by the meter, the smallest model tried takes {read:.3f} of the "
            "original's energy. Ask for more, or average several runs in the meter if it is noisy."
        )

    def _outline(self, share: float, whole: float = 1) -> SlicedModel:
        return self.shrinker.outline(
            partial(self.shrinker.design, share) if share < whole else CompressionConfig
        )

    def _spare(self, share: float) -> None:
        """Decide which layers a quantized model of about this cost leaves in float."""
        if self.harness.precision:
            self.harness.leave_in_float(())
            self.harness.leave_in_float(layers_to_spare(self.shrinker, share, self.harness.precision))

    def _refitted(self, shrunk: Shrunk, share: float) -> Candidate:
        model, agreement, notes = refit_if_better(self.shrinker, shrunk)
        notes += notes_on(shrunk, self.shrinker, share)
        return Candidate(model, share, agreement, parts_of(shrunk), notes, design=shrunk.design)

    def _trained(
        self, found: Candidate, steps: int, trial: int, search: Search | None, saved: SavedDesign | None
    ) -> Candidate:
        if search and search.spent:
            found.notes.append(f"Of the {steps:,} steps, the method's search took {search.spent:,}.")
            steps -= search.spent
        recover = partial(search.finish, self.recover) if search else self.recover
        if saved:
            saved.save(found.design)
        training = recover(found.model, steps, self._checkpoint(trial)) if steps or search else None
        if saved:
            saved.remove()
        return replace(found, training=training, agreement=None) if training else found

    def _finished(self, found: Candidate) -> Candidate:
        """Portable or, if the aim is time, folded; and quantized if that was asked for."""
        lost = found.agreement.damage if found.agreement else 0.0
        model, names = found.model, {name: name for name, _ in found.model.named_modules()}
        if self.portable:
            model, names = self.portable.restated(model, found.design)
        elif isinstance(self.shrinker.cost, LatencyCost):
            model = self.harness.prepare(model)
        found = replace(
            found, model=model, names=names, agreement=found.agreement if model is found.model else None
        )
        if not self.harness.ships_artifact:
            return found
        floats = [names[name] for name in self.harness.floats if name in names]
        artifact = self.harness.build(model, floats, damage=lost)
        if (
            artifact.repaired
            and isinstance(self.shrinker.cost, LatencyCost)
            and not self.harness.remote_table
        ):
            self._check_gain(model, artifact)
        return replace(found, artifact=artifact, agreement=None)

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
