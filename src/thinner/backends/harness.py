"""Timing candidate models against the original in the back end that will serve them, and time as a cost."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from math import inf, prod
from typing import Any

import numpy as np
from torch import nn

from thinner.backends.backend import Artifact, Backend, BuildOptions
from thinner.backends.contention import Contention
from thinner.backends.table import KernelTimes, LatencyTable
from thinner.backends.workload import CallCounts, Generate, count_calls
from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError
from thinner.core.progress import stage, track
from thinner.core.timing import Stopwatch, Times, ratio_of, time_in_turn
from thinner.graph import Graph, Op
from thinner.graph.costs import (
    CALL,
    MACS_PER_VALUE,
    Charge,
    Count,
    Kernel,
    Length,
    Surface,
    Widths,
    Work,
    charge,
    count_of,
    kernel_of,
    total,
)
from thinner.graph.layers import VIEWS, Layer
from thinner.quantization import Precision

_STEP = 8
"""The floats in a vector register of the narrowest processors that models are served on."""
_LEAST_REST = 0.02
"""The ops without a measured kernel get at least this share of the model's time."""
_SURPRISE = 1.5
"""A quantized file may do this many times the damage for which it was chosen."""
_RELOADS, _NEAR_MISS = 3, 0.85
"""An artifact that gives this share of a speed-up is timed up to so many more times."""


@dataclass
class LatencyHarness:
    """The original model in its back end, beside which other models are built and timed."""

    backend: Backend
    model: nn.Module
    example: Batch
    options: BuildOptions = field(default_factory=BuildOptions)
    """How the other models are built."""
    remote_table: LatencyTable | None = None
    """The times on another machine, if the result is for that one."""
    fold: Callable[[nn.Module], nn.Module] | None = None
    """Folds a model's norms, if that is allowed."""

    def __post_init__(self) -> None:
        self._shares_cpu = self.backend.device(self.model) == "cpu" and not self.backend.has_own_clock
        self.contention = self.backend.contention if self._shares_cpu else Contention()
        """What other work did to the last timing."""
        self._usual = inf
        """The original's seconds when the machine was last known to be quiet."""

    @property
    def precision(self) -> Precision | None:
        """What the other models are quantized to."""
        return self.options.precision

    @property
    def ships_artifact(self) -> bool:
        """Whether a result is scored and delivered as its artifact, rather than as its PyTorch model."""
        return self.precision is not None or self.backend.ships_float

    @cached_property
    def original(self) -> Artifact:
        """The original as it came, in its own precision."""
        return self.backend.build(self.model, self.example, BuildOptions(will_quantize=bool(self.precision)))

    @cached_property
    def kernel_times(self) -> KernelTimes:
        return KernelTimes(self.backend, self.model, self.remote_table)

    @cached_property
    def baseline_seconds(self) -> tuple[float, float]:
        """The original's seconds, and its seconds when it is folded and quantized with nothing removed."""
        if self.remote_table and self.remote_table.original:
            return self.remote_table.original, max(self.remote_table.anchors)[1]
        model = self.prepare(self.model)
        same = model is self.model and not self.ships_artifact
        before, after = self.time_pair(self.original if same else self.build(model, mock=True), precise=False)
        return float(np.median(before)), float(np.median(before if same else after))

    @cached_property
    def call_counts(self) -> CallCounts | None:
        """How often the workload calls each module, if there is a workload."""
        return count_calls(self.model, self.example, self.backend.workload) if self.backend.workload else None

    def check(self) -> None:
        """Refuse a model that the back end cannot run."""
        self.backend.check(self.model, self.options)
        if self.remote_table and self.backend.folds_norms and not self.fold:
            raise ThinnerError(
                "A table for PyTorch counts on folding BatchNorm, which portable=True rules out. "
                "Compress on the other machine, or leave out portable."
            )
        _ = self.call_counts
        self.original.stopwatch()

    def cost(self, graph: Graph) -> "LatencyCost":
        return LatencyCost(graph, self)

    def in_float(self) -> "LatencyHarness":
        """Return a harness like this one that does not quantize."""
        other = replace(self, options=replace(self.options, precision=None))
        if "original" in vars(self):
            other.original = self.original
        return other

    def round_to(self, precision: Precision, floats: Collection[str], damage: float) -> None:
        """From now on, build in this precision with these layers in float, which should do that damage."""
        self.options = replace(self.options, precision=precision, floats=floats, tolerance=_SURPRISE * damage)

    def prepare(self, model: nn.Module) -> nn.Module:
        """Fold a model's norms, if that is allowed and makes it faster here."""
        return self.fold(model) if self.fold and self.backend.folds_norms else model

    def build(self, model: nn.Module, **changes: Any) -> Artifact:
        """Build a model in the present precision. The keywords replace fields of `BuildOptions`."""
        options = replace(self.options, **changes)
        if options.mock:
            options = replace(options, calibration=None)
        build = self.backend.quantize if self.precision else self.backend.build
        return build(model, self.example, options)

    def time_pair(self, artifact: Artifact, *, precise: bool = True, beside: Artifact | None = None) -> Times:
        """Return the times of the original, or of `beside`, and an artifact's, from the main process."""
        if beside:
            return self.time_all([beside.stopwatch, artifact.stopwatch], precise=precise)
        times = self.time_all(
            [self.original.stopwatch, artifact.stopwatch], precise=precise, usual=self._usual
        )
        # If a precise timing has waited in vain, the machine has become slower for good.
        self._usual = min(float(np.median(times[0])), inf if precise else self._usual)
        return times

    def time_all(self, stopwatches: Sequence[Stopwatch], *, precise: bool, usual: float = inf) -> Times:
        """Run some stopwatches in turn in the main process, and return their quiet rounds."""
        timing = partial(time_in_turn, stopwatches, precise=precise, usual=usual)
        with stage("Timing"):
            times, contention = self.contention.watch(timing, self.backend.threads if self._shares_cpu else 1)
        if self._shares_cpu:
            self.contention = contention
        return times

    def time_for(self, artifact: Artifact, wanted: float) -> Times:
        """Time an artifact, and load and time it again if it only just misses a speed-up.

        Two timings of one file can differ by a tenth. Noise only adds time, so the quickest counts.
        """
        times = self.time_pair(artifact)
        for _ in range(_RELOADS):
            if not _NEAR_MISS * wanted < ratio_of(*times)[1] < wanted:
                break
            del artifact.stopwatch
            times = min(times, self.time_pair(artifact), key=lambda pair: np.median(pair[1]))
        return times

    def speedup_of(self, mock: nn.Module, expected: float = 0.0) -> float:
        """Return how many times as fast as the original a model of these sizes is."""
        return ratio_of(*self.time_for(self.build(self.prepare(mock), mock=True), expected))[1]

    def first_token_seconds(self, model: nn.Module) -> list[float] | None:
        """Return the original's and a model's seconds to the first token, if the workload is generation."""
        if not isinstance(self.backend.workload, Generate):
            return None
        single = replace(self, backend=self.backend.replace(workload=Generate(1)))
        stopwatches = single.original.stopwatch, single.build(model, mock=True).stopwatch
        return np.median(time_in_turn(stopwatches), axis=1).tolist()


class LatencyCost:
    """The time of each op, as a share of the time of the model with nothing removed.

    It is measured for products and convolutions, and shared out by size among the other ops.
    """

    step = _STEP

    def __init__(self, graph: Graph, harness: LatencyHarness) -> None:
        self.graph, self.harness, self.call_counts = graph, harness, harness.call_counts
        self._surface = cache(self._measure)
        self._recorded = Counter(call.module for call in graph.traces[0].calls)

    @cached_property
    def charges(self) -> Sequence[Charge]:
        """The layers are timed when this is first read, each in the precision that it has then."""
        graph, harness, table = self.graph, self.harness, self.harness.remote_table
        self.precision, self.floats = harness.precision, table.floats if table else harness.options.floats
        whole = harness.baseline_seconds[1]
        ops = [op for op in graph.traces[0].ops if any(value.from_input for value in op.inputs)]
        kernels = {op: found for op in ops if (found := kernel_of(graph, op))}
        measured = [self._kernel_charge(op, *found) for op, found in track(kernels.items(), "Timing layers")]
        rest = [count for op in ops if op not in kernels for count in self._work(op)]
        self.unit = 1.0  # so that charges are in seconds until their sum is known
        in_kernels = sum(float(found.at({})) for found in measured)
        in_rest = max(whole - in_kernels, _LEAST_REST * whole) if rest else 0.0
        self.unit = in_kernels + in_rest or 1.0
        self.rate = in_rest / self.unit / (total(rest, {}) or 1)
        return [*measured, *(charge(count, self.rate) for count in rest)]

    def price(self, work: Work) -> float:
        """Return the cost of ops that a transform adds, at the rate of those without a measured kernel."""
        return self.rate * work.size

    def surface(self, layer: Layer, kernel: Kernel, inputs: int, outputs: int) -> Surface:
        """Return the cost of one of a layer's kernels, as a function of its inputs and outputs."""
        return partial(self._share, self._runs(layer.ops[0], kernel, inputs, outputs))

    def _share(self, surface: Surface, inputs: Any, outputs: Any) -> Any:
        return surface(inputs, outputs) / self.unit

    def _kernel_charge(self, op: Op, kernel: Kernel, *axes: Any) -> Charge:
        inputs, outputs = (Length.of(self.graph, axis) for axis in axes)
        surface = self._runs(op, kernel, inputs.full, outputs.full)

        def at(widths: Widths) -> Any:
            return self._share(surface, inputs(widths), outputs(widths))

        return Charge(op, list(inputs.slopes | outputs.slopes), at)

    def _runs(self, op: Op, kernel: Kernel, inputs: int, outputs: int) -> Surface:
        """Return the seconds of an op's kernel, or of all its runs in the workload, by its widths."""
        precision = self.precision
        if precision and op.module in self.floats:
            precision = next(
                (p for p in self.harness.backend.precisions if p.name == precision.float_type), None
            )
        if self.call_counts is None:
            return self._surface(kernel, inputs, outputs, precision)
        runs = defaultdict[Kernel, float](float)
        for size, times in self._calls(op):
            rows = (max(1, round(kernel.places[0] * size)), *kernel.places[1:])
            runs[kernel._replace(places=rows)] += times
        surfaces = [(times, self._surface(run, inputs, outputs, precision)) for run, times in runs.items()]
        return lambda n, m: sum((times * surface(n, m) for times, surface in surfaces), 0.0 * n * m)

    def _calls(self, op: Op) -> list[tuple[float, float]]:
        """Return each size at which the workload runs an op, relative to the example's, and how often."""
        if self.call_counts is None:
            return [(1, 1)]
        usual = prod(op.call.inputs[0].shape) if op.call.inputs else 1
        calls = self.call_counts.get(op.module, {}).items()
        return [(prod(shape) / max(usual, 1), times / self._recorded[op.module]) for shape, times in calls]

    def _work(self, op: Op) -> list[Count]:
        calls = self._calls(op)
        size = sum(size * times for size, times in calls)
        made = [] if op.name in VIEWS else [(size, self.graph.axes[value]) for value in op.outputs]
        macs = [(size * factor / MACS_PER_VALUE, axes) for factor, axes in self.graph.facts[op].macs]
        overhead = Count(op, CALL * sum(times for _, times in calls), ())
        return [overhead, *(count_of(self.graph, op, *term) for term in (*made, *macs))]

    def _measure(self, kernel: Kernel, inputs: int, outputs: int, precision: Precision | None) -> Surface:
        """Time a kernel along its inputs and along its outputs. Past an overhead, the two lines multiply."""
        ways = self.harness.backend.ways
        resizes = ways is None or "channels" in ways or "rank" in ways
        n, m = (_grid(inputs), _grid(outputs)) if resizes else ([inputs], [outputs])
        seconds_at = partial(self.harness.kernel_times.seconds, kernel, precision=precision)
        if kernel.depthwise:
            line = seconds_at([(size, size) for size in m])
            return lambda _, outputs: np.interp(outputs, m, line)
        sizes = [*((size, outputs) for size in n), *((inputs, size) for size in m), (n[0], m[0])]
        seconds = np.array(seconds_at(sizes))
        overhead = min(seconds[-1], 0.9 * seconds[:-1].min())
        by_inputs, by_outputs = np.split(seconds[:-1] - overhead, [len(n)])
        lines = (n, by_inputs / by_inputs[-1]), (m, by_outputs)
        return lambda *at: (
            overhead + prod(np.interp(size, *line) for size, line in zip(at, lines, strict=True))
        )


def _grid(most: int) -> list[int]:
    """Return the widths to time: the first multiples of a step, then four to each doubling, and `most`."""
    step = _STEP if most <= 16 * _STEP else 2 * _STEP
    counts = (k for k in range(1, -(-most // step)) if k < 16 or k % 2 ** (k.bit_length() - 3) == 0)
    return [*(k * step for k in counts), most]
