"""The runtime that a job works in: the one that was named, or else the fastest that is installed."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from torch import nn

from thinner.backends import Artifact, BuildOptions
from thinner.backends.harness import LatencyHarness
from thinner.backends.measure import Speedup
from thinner.backends.onnx.exports import Exports
from thinner.backends.resolve import AUTO, ServingTarget, installed_targets
from thinner.calibration.context import ModelContext
from thinner.compression.precisions import Rounding, best_of, choose_precision
from thinner.core.batches import Batch
from thinner.core.errors import PrecisionError, ThinnerError
from thinner.core.state import clone
from thinner.core.weights import device_of
from thinner.graph.costs import count_macs
from thinner.graph.edits.substitutions import fold_norms
from thinner.quantization.study import Calibration
from thinner.report import NOTICEABLE

_FEWEST_MACS, _MOST_BYTES = 2**24, 2**29
"""A model is timed in runtimes that nobody named only between these sizes. A smaller one spends its time on
the call, and a larger one takes long to export."""


@dataclass
class Runtime:
    """The original in one runtime, with what the choice of that runtime found."""

    target: ServingTarget
    harness: LatencyHarness
    milliseconds: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def open(cls, target: ServingTarget, context: ModelContext, portable: bool) -> "Runtime":
        """Load the original in its back end, and refuse a model that cannot run there."""
        graph, calibration = context.graph, Calibration(context.original, context.sample, context.outputs)
        fold = None if portable else partial(fold_norms, batches=graph.batches, protected=graph.protected)
        options = BuildOptions(
            target.precision, calibration=calibration, optimize=True, protected=graph.protected
        )
        harness = LatencyHarness(
            target.backend, context.original, context.example, options, target.remote_table, fold
        )
        harness.check()
        return cls(target, harness)

    def roundings(self) -> list[Rounding]:
        """Return the ways to round the model here, or raise a PrecisionError if none is of use."""
        if isinstance(self._roundings, PrecisionError):
            raise self._roundings
        return self._roundings

    @property
    def speedup(self) -> float:
        """What rounding alone gains here."""
        return best_of(found).speedup if isinstance(found := self._roundings, list) and found else 1.0

    @cached_property
    def _roundings(self) -> list[Rounding] | PrecisionError:
        try:
            return choose_precision(self.harness, self.target.precisions) if self.target.precisions else []
        except PrecisionError as error:
            return error


def fastest_runtime(targets: Sequence[ServingTarget], context: ModelContext, portable: bool) -> Runtime:
    """Return the runtime in which the model is fastest, once it is rounded without much damage.

    Calibrating a rounding is slow. So after the first, a runtime is calibrated only if its mocks are faster.
    """
    exports, runtimes, notes = Exports(), [], []
    with exports.keeping():
        for target in targets:
            try:
                runtimes.append(Runtime.open(_exporting_with(exports, target), context, portable))
            except ThinnerError as error:
                if target is targets[-1] and not runtimes:
                    raise
                notes.append(f"{target.backend.name} was left out. {error}")
    best, *others = runtimes
    milliseconds: dict[str, float] = {}
    for other in others:
        gain, (ours, theirs) = best.speedup, (each.target.backend.name for each in (best, other))
        artifacts = [best.harness.original, other.harness.original, *mocks_of(other.harness, other.target)]
        original, *times = milliseconds_of(other.harness, artifacts)
        milliseconds |= {ours: original / gain, theirs: min(times)}
        if NOTICEABLE * min(times) < original / gain:
            milliseconds[theirs] = times[0] / other.speedup
            best = other if milliseconds[theirs] < milliseconds[ours] else best
    best.milliseconds, best.notes = milliseconds, notes
    return best


def mocks_of(harness: LatencyHarness, target: ServingTarget) -> Iterator[Artifact]:
    """Yield the uncut model with every layer in each of some precisions, fit only to be timed."""
    for precision in target.precisions:
        options = replace(harness.options, precision=precision, floats=(), mock=True, calibration=None)
        with suppress(ThinnerError):
            yield harness.backend.quantize(harness.model, harness.example, options)


def milliseconds_of(harness: LatencyHarness, artifacts: Sequence[Artifact]) -> list[float]:
    """Time some artifacts roughly, in turn."""
    times = harness.time_all([artifact.stopwatch for artifact in artifacts], precise=False)
    return (1000 * np.median(times, axis=1)).tolist()


def other_runtimes(model: nn.Module, example: Batch, threads: int | None) -> Iterator[ServingTarget]:
    """Yield the installed runtimes, if they are worth timing for this model. They share their exports."""
    size = sum(weight.nbytes for weight in model.parameters())
    if device_of(model).type == "cpu" and size <= _MOST_BYTES and count_macs(model, example) >= _FEWEST_MACS:
        exports = Exports(rigid=True)
        with exports.keeping():
            yield from (_exporting_with(exports, each) for each in installed_targets(AUTO, threads)[0])


def speedups_elsewhere(harness: LatencyHarness, model: nn.Module) -> dict[str, Speedup]:
    """Time a model beside its original in the first installed runtime that takes both."""
    for target in other_runtimes(harness.model, harness.example, harness.backend.threads):
        there = LatencyHarness(target.backend, harness.model, harness.example)
        with suppress(Exception):  # a mock is not checked, and must not cost the caller a finished result
            pair = harness.model, clone(model, share_weights=True).eval()
            original, small = (there.build(each, mock=True) for each in pair)
            times = there.time_pair(small, precise=False, beside=original)
            return {target.backend.name: Speedup.of(times, there.contention.doubt)}
    return {}


def _exporting_with(exports: Exports, target: ServingTarget) -> ServingTarget:
    return target._replace(backend=target.backend.replace(exports=exports))
