"""The call with no budget: the fastest model that loses at most a point, and the curve that led to it.

First come the plain alternatives. What the rounding should leave of the point is then spent on cuts. A model
takes several passes over the data to make, so each cut is aimed by its predicted damage, the next aim is
corrected by what the last one really lost, and only the deepest that passes in float is rounded. If no cut
gains anything, the whole model is.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from math import floor

import numpy as np

from thinner.backends import Artifact
from thinner.backends.measure import Speedup, size_of
from thinner.compression.finish import Candidate
from thinner.compression.precisions import best_of
from thinner.compression.within_drop import DropSearch
from thinner.core.errors import BudgetError, PrecisionError
from thinner.core.state import clone
from thinner.core.timing import ratio_of
from thinner.report import NOTICEABLE, SHORTFALL, Choice, Point

_AIM = 0.8
"""A cut aims at this share of the limit."""
_CUTS, _DEEPEST = 3, 0.5
"""At most so many cuts are tried. Each keeps at least this share of the cost of the last that passed."""
_DRAFTS = (_CUTS, 1)
"""If the cuts pass in float and fail once they are rounded, the search starts again for one milder cut."""
_WORTHWHILE = 0.92
"""A cut is tried only if it keeps at most this share of the last that passed."""
_OPTIMISM = 1.5
"""The first cut is taken to do so many times its predicted damage."""
_SHARES = (0.9, 0.8, 0.65, 0.5, 0.35, 0.25, 0.15, 0.08, 0.0)
"""The shares of the cost whose damage is predicted, in turn, until one does too much."""
_BOLDER, _MILDER = 8.0, 0.7
"""The next aim follows what was left of the limit, by at most this factor after a pass. After a failure it
falls faster, and by at least the second, since the first cuts do more damage than is predicted."""
_LOSSLESS = 0.15
"""A plain alternative that loses at most this share of the limit gains nothing from a fit."""
_CLOSE = 0.9
"""Two models whose rough times are within this ratio are timed again with care."""
_CLEARLY_LESS = 0.8
"""Of two models that are as fast, the later is taken only if it does under this share of the damage."""


@dataclass
class FastestSearch(DropSearch):
    """Measures each model's loss and speed, and keeps the fastest that passes."""

    curve: list[Point] = field(default_factory=list)
    _chosen: int | None = None
    _timed: Artifact | None = None
    """The best model as the back end runs it."""

    def run(self) -> Candidate:
        """Return the fastest model that passes, which may be the original."""
        job, harness = self.job, self.job.harness
        for name, plain in self._plain():
            self.consider(self.judge.judged(plain), name)
        with suppress(PrecisionError):  # a cut model may not take a rounding that the whole one does
            self._try_cuts()
            if self.steps and job.shrinker.floor < SHORTFALL:
                self.try_training()
        if self._uncut_may_win():
            self.try_uncut()
        harness.kernel_times.save()
        if not (self.best and self._timed and self._chosen is not None):
            names = {name: name for name, _ in harness.model.named_modules()}
            return Candidate(
                clone(harness.model), 1.0, times=harness.time_pair(harness.original), names=names
            )
        times = harness.time_pair(self._timed)
        point = self.curve[self._chosen]
        point.speedup = Speedup.of(times, harness.contention.doubt)
        point.budget = point.budget if point.plain else _name_of(self.best, point.speedup.median)
        return replace(self.best, times=times)

    @property
    def choice(self) -> Choice:
        """What the report says of the choice."""
        measured = self.judge.by_eval_data or any(p.metric and not p.metric.is_agreement for p in self.curve)
        return Choice(index=self._chosen, limit=self.limit, point=self.judge.point, measured=measured)

    def consider(self, candidate: Candidate, plain: str = "") -> None:
        """Time a judged model beside the original and the best so far, and add it to the curve."""
        harness = self.job.harness
        artifact = candidate.artifact or harness.build(harness.prepare(candidate.model), mock=True)
        others = [each.stopwatch for each in (harness.original, self._timed) if each]
        times = harness.time_all([*others, artifact.stopwatch], precise=False)
        if self.passes(candidate) and self._beats_best(candidate, artifact, ratio_of(*times[-2:])[1]):
            self.best, self._timed, self._chosen = candidate, artifact, len(self.curve)
        speedup = Speedup.of(times[[0, -1]], harness.contention.doubt)
        before, after = (size_of(model, harness.example).macs for model in (harness.model, candidate.model))
        assert candidate.agreement
        self.curve.append(
            Point(
                budget=plain or _name_of(candidate, speedup.median),
                speedup=speedup,
                macs=after / max(before, 1),
                agreement=candidate.agreement,
                metric=candidate.scores.after if candidate.scores else None,
                lost=candidate.lost,
                plain=bool(plain),
            )
        )

    def _beats_best(self, candidate: Candidate, artifact: Artifact, gain: float) -> bool:
        if not self.best:
            return gain >= NOTICEABLE
        if _CLOSE < gain < 1 / _CLOSE:
            gain = ratio_of(*self.job.harness.time_pair(artifact, beside=self._timed))[1]
        is_closer = _damage(candidate) < _CLEARLY_LESS * _damage(self.best)
        return gain >= SHORTFALL if is_closer else gain > 1 / SHORTFALL

    def _uncut_may_win(self) -> bool:
        """Return whether the whole model, folded or with its rounding fitted, may beat the best so far."""
        harness, roundings = self.job.harness, self.job.roundings
        if not (harness.ships_artifact or (harness.backend.folds_norms and harness.fold)):
            return False
        if not (self.best and roundings and self._chosen is not None):
            return not self.best or self.best.share == 1
        rounding = best_of(roundings)
        is_final = rounding.precision.is_float or self.best.lost <= _LOSSLESS * self.limit
        lead = self.curve[self._chosen].speedup.median / rounding.speedup
        return lead < (SHORTFALL if is_final else 1 / SHORTFALL)

    def _plain(self) -> Iterator[tuple[str, Candidate]]:
        """Yield the model as the runtime would run it by itself, and with every layer simply rounded."""
        harness, default = self.job.harness, self.job.harness.backend.default_precision
        protected = {name.rpartition(".")[0] for name in harness.options.protected}
        names = {name: name for name, _ in harness.model.named_modules()}
        for precision in dict.fromkeys(sorted(self.job.precisions, key=lambda each: each != default)):
            if precision in harness.backend.precisions or precision.float_type == "float32":
                name = f"{harness.backend.name}'s default" if precision == default else f"plain {precision}"
                model = clone(harness.model)
                with suppress(PrecisionError):
                    options = replace(harness.options, precision=precision, floats=protected, plain=True)
                    artifact = harness.backend.quantize(model, harness.example, options)
                    yield name, Candidate(model, 1.0, artifact=artifact, names=names)

    def _try_cuts(self) -> None:
        """Spend on cuts what the rounding leaves of the limit, first as predicted and then as found."""
        roundings, check = self.job.roundings, self.job.cross_check
        rounding = best_of(roundings).damage * check.data.predictions / check.unit if roundings else 0.0
        spent = self.judge.rate * rounding
        for count in _DRAFTS:
            if not (drafts := list(islice(self._drafts(spent), count))):
                return
            for draft in reversed(drafts):
                self.consider(finished := self.judge.judged(self.job.finish(draft)))
                if self.passes(finished):
                    return
            # Some of this is noise, and some goes with the cuts, so half of their room is always left.
            found = min(finished.lost - draft.lost, (spent + _AIM * self.limit) / 2)
            spent, self.low, self.high = max(spent, found), draft.share, 1.0

    def _drafts(self, spent: float) -> Iterator[Candidate]:
        """Yield ever smaller models in float that should pass once rounded. The first to fail is timed."""
        job, room = self.job, _AIM * self.limit - spent
        if room <= 0 or job.shrinker.floor > _WORTHWHILE:
            return
        job.shrinker.aim_at(_DEEPEST**2)
        aim = room / self.judge.rate / _OPTIMISM
        for _ in range(_CUTS):
            share = self._share_for(aim)
            if share <= _WORTHWHILE * self.high and job.time_positions(job.shrinker, share):
                share = self._share_for(aim)
            if share > _WORTHWHILE * self.high:
                return
            try:
                draft = self.judge.judged(job.draft(share))
            except BudgetError:
                return
            left = room / max(self._points(draft), draft.lost - _AIM * room, room / _BOLDER)
            if draft.lost + spent <= self.limit:
                self.high, aim = share, self._predicted(share) * left
                yield draft
            else:
                if not self.low:
                    self.consider(replace(draft, lost=draft.lost + spent))
                self.low, aim = share, self._predicted(share) * min(left**1.5, _MILDER)

    def _share_for(self, aim: float) -> float:
        """Return the share of the cost whose cuts should do some damage, as far as a step may go."""
        least = max(_DEEPEST * self.high, (3 * self.low + self.high) / 4, self.job.shrinker.floor)
        shares, damages = [1.0], [0.0]
        for share in dict.fromkeys(max(share, least) for share in _SHARES):
            with suppress(BudgetError):
                damages.append(max(self._predicted(share), damages[-1]))
                shares.append(share)
            if damages[-1] > aim:
                break
        return float(np.interp(aim**0.5, np.sqrt(damages), shares))

    def _predicted(self, share: float) -> float:
        """Return the softened damage that is predicted for a share of the cost."""
        return self.job.shrinker.choose(share).total_damage / self.job.cross_check.unit

    def _points(self, candidate: Candidate) -> float:
        """Return a model's loss with less noise, since few answers change and all are damaged."""
        return (max(candidate.lost, 0) + self.judge.rate * _damage(candidate)) / 2


def _damage(candidate: Candidate) -> float:
    assert candidate.agreement
    return candidate.agreement.softened


def _name_of(candidate: Candidate, speedup: float) -> str:
    """Name a model after the budget that would give it."""
    if candidate.share < 1:
        return f"speedup={floor(10 * speedup) / 10:g}"
    precision = candidate.artifact and candidate.artifact.precision
    return f"fitted {precision}" if precision else "uncut"
