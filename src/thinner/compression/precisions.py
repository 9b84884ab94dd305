"""The ways to round a model that the allocator chooses among, each with its damage and its measured speed.

What int8 gains on a layer depends on its neighbours, through the ops that a runtime fuses and the conversions
that it adds. So whole files are timed: first with each kind of layer in float, to see where int8 pays, and
then with ever more of the layers that rounding hurts most.

These files differ by a few percent, while their lead over the original moves by a tenth with what else is in
the shared cache. So only the first is timed beside the original, and the others beside the first.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import log
from typing import NamedTuple

from thinner.backends import Artifact
from thinner.backends.harness import LatencyHarness
from thinner.calibration.backward import measure_damage
from thinner.calibration.sample import some_of
from thinner.core.distributed import broadcast
from thinner.core.errors import PrecisionError
from thinner.core.pareto import unbeaten
from thinner.core.progress import track
from thinner.core.timing import ratio_of
from thinner.quantization import Precision
from thinner.quantization.study import Study
from thinner.report import SHORTFALL

_SLIGHT = 0.03
"""A rounding with no more damage than this is taken without weighing it against cuts."""
_PRICE = 0.05
"""Without a speed to meet, each 1% of speed is worth a hundredth of this damage."""
_SPARE_PRICE = 0.002
"""The same, for speed beyond what was asked for."""
_MOST_DAMAGE = 0.1
"""A rounding that does more is not offered, however fast it is."""
_GOALS = (0.1, 0.03, 0.01, 0.003, 0.001)
"""The damages for which the layers in float are chosen."""
_GAIN = 1.02
"""A file must be this many times as fast as another for the clock to tell."""
_SAFER, _NEGLIGIBLE = 1.2, 0.001
"""A file that is no faster needs less damage by this factor and amount, as floats weigh more after cuts."""
_SHORTEST = 1e-4
"""A model that takes fewer seconds spends them on the call, so its layers are not weighed by the clock."""
_FLOAT_PENALTY = 2.0
"""Without the clock, a layer in float is taken to add this many times its own time, with the conversions."""
_FLOAT_SAMPLES = 32


class Rounding(NamedTuple):
    """A precision and the layers that it leaves in float, as they serve the uncut model."""

    precision: Precision
    floats: frozenset[str]
    damage: float
    speedup: float

    def apply_to(self, harness: LatencyHarness) -> None:
        """Have a harness build its next models so."""
        harness.round_to(self.precision, self.floats, self.damage)


def best_of(roundings: Sequence[Rounding]) -> Rounding:
    """Return the rounding that trades damage for speed best, where no speed was asked for."""
    slight = [each for each in roundings if each.damage <= _SLIGHT] or roundings[:1]
    return min(slight, key=partial(_loss, _PRICE))


def enough_for(speedup: float, roundings: Sequence[Rounding]) -> Rounding | None:
    """Return the best rounding that gives a speed-up by itself with slight damage, if any does."""
    enough = [each for each in roundings if each.speedup >= speedup and each.damage <= _SLIGHT]
    return min(enough, key=partial(_loss, _SPARE_PRICE), default=None)


def _loss(price: float, rounding: Rounding) -> float:
    return rounding.damage - price * log(rounding.speedup)


def choose_precision(harness: LatencyHarness, precisions: Sequence[Precision]) -> list[Rounding]:
    """Return the roundings that keep a model's answers, and set the harness to the best of them."""
    finder = _Finder(harness)
    found = [finder.fastest(precision) for precision in track(precisions, "Timing precisions")]
    if not all(rounding.precision.is_float for rounding in found):
        found += finder.safer_than(_start_among(found))
    roundings = unbeaten([*found, *finder.passed_over], lambda each: (each.damage, -each.speedup))
    roundings = [each for each in roundings if each.damage <= _MOST_DAMAGE] or roundings[:1]
    best = best_of(roundings)
    if finder.uses_clock and best.speedup < SHORTFALL:
        raise PrecisionError(f"{best.precision} runs this model at {best.speedup:.2f}x the speed of float.")
    best.apply_to(harness)
    return roundings


def _start_among(found: Sequence[Rounding]) -> Rounding:
    """Return the quantized rounding from which layers go back to float: the first, or a faster one.

    If many will have to, what counts is the speed of their type of float.
    """
    in_float = {each.precision.name: each.speedup for each in found if each.precision.is_float}
    start, *others = (each for each in found if not each.precision.is_float)

    def speed(rounding: Rounding) -> float:
        return in_float.get(rounding.precision.float_type, 1.0) if needs_many else rounding.speedup

    needs_many = start.damage > _MOST_DAMAGE
    for other in others:
        start = other if speed(other) > _GAIN * speed(start) else start
    return start


class _Finder:
    def __init__(self, harness: LatencyHarness) -> None:
        self.harness, self.data = harness, harness.options.calibration
        self.protected = frozenset(name.rpartition(".")[0] for name in harness.options.protected)
        self.studies: dict[Precision, Study] = {}
        self.float_damage = {"float32": 0.0}
        self.uses_clock = not harness.remote_table
        self.passed_over: list[Rounding] = []
        """Those that were timed on the way to the fastest, and do less damage."""
        self.first: tuple[Artifact, float] | None = None
        """The first file that was timed, and its speed-up."""

    def fastest(self, precision: Precision) -> Rounding:
        """Round every kind of layer that gains by it."""
        harness, table = self.harness, self.harness.remote_table
        options = replace(harness.options, precision=precision)
        study = self.studies[precision] = harness.backend.study(harness.model, harness.example, options)
        if table:
            original, uncut = harness.baseline_seconds
            return self._rounding(precision, self.protected.union(table.floats), original / uncut)
        best = self._timed(precision, self.protected)
        self.uses_clock &= study.is_timed or precision.is_float
        for kind in dict.fromkeys(study.kinds.values()) if self.uses_clock else ():
            floats = best.floats.union(name for name, its in study.kinds.items() if its == kind)
            other = self._timed(precision, floats)
            if other.speedup > _GAIN * best.speedup:  # which may be noise
                other = self._timed(precision, floats)
            if other.speedup > _GAIN * best.speedup:
                best, other = other, best
            if _SAFER * other.damage + _NEGLIGIBLE < best.damage:
                self.passed_over.append(other)
        return best

    def safer_than(self, first: Rounding) -> Iterator[Rounding]:
        """Yield roundings with ever less damage, and last the one that runs no layer in its precision."""
        study, last = self.studies[first.precision], first
        for goal in (*(goal for goal in _GOALS if goal < first.damage / 1.5), 0.0):
            floats = broadcast(study.spare(last.floats, goal)) if goal else first.floats.union(study.kinds)
            if floats == last.floats:
                continue
            if self.uses_clock:
                last = self._timed(first.precision, floats)
            else:
                share = sum(study.work[name] for name in sorted(floats - first.floats)) / sum(
                    study.work.values()
                )
                last = self._rounding(first.precision, floats, first.speedup / (1 + _FLOAT_PENALTY * share))
            yield last

    def _timed(self, precision: Precision, floats: frozenset[str]) -> Rounding:
        return self._rounding(precision, floats, self._speedup(self._mock(precision, floats)))

    def _speedup(self, mock: Artifact) -> float:
        time_pair = partial(self.harness.time_pair, mock)
        if self.first:
            first, speedup = self.first
            before, after = time_pair(precise=False, beside=first)
            return speedup * float(before.min() / after.min())  # noise only ever adds time
        times = time_pair(precise=False)
        self.uses_clock &= bool(times[0].min() > _SHORTEST)
        self.first = mock, ratio_of(*(time_pair() if self.uses_clock else times))[1]
        return self.first[1]

    def _rounding(self, precision: Precision, floats: frozenset[str], speedup: float) -> Rounding:
        study = self.studies[precision]
        if self.data and precision.float_type not in self.float_damage:
            served, batches = (
                self._mock(precision, study.kinds).model,
                some_of(self.data.sample.fitting, _FLOAT_SAMPLES),
            )
            damage = measure_damage(self.harness.model, served, batches, self.data.outputs, seed=0)
            self.float_damage[precision.float_type] = damage / self.data.predictions
        damage = study.damage(floats) + self.float_damage.get(precision.float_type, 0.0)
        return Rounding(precision, floats, broadcast(damage), speedup)

    def _mock(self, precision: Precision, floats: Collection[str]) -> Artifact:
        harness = self.harness
        options = replace(harness.options, precision=precision, floats=floats, mock=True, calibration=None)
        return harness.backend.quantize(harness.prepare(harness.model), harness.example, options)
