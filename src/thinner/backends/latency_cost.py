"""Time as a cost: measured for products and convolutions, and shared out by size among the other ops."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np

from thinner.backends.workload import CallCounts
from thinner.core.progress import track
from thinner.graph import Graph, Op
from thinner.graph.cost.budgets import Charge, Surface, charge
from thinner.graph.cost.counts import Count, Length, Widths, count_of, total
from thinner.graph.cost.kernels import Kernel, kernel_of
from thinner.graph.layers import VIEWS, Layer

STEP = 8
"""The floats in a vector register of the narrowest processors that models are served on."""
_CALL, _MACS_PER_VALUE = 2000, 16
"""An op without a measured kernel is weighed in values written: its own, 2000 a call, and one for 16 MACs."""
_LEAST_REST = 0.02
"""Those ops get at least this share of the model's time."""
_FLOAT_PENALTY = 2.0
"""How many times as long a layer takes if a quantized model leaves it in float."""


class LatencyCost:
    """The time of each op, as a share of the time of the model with nothing removed.

    Args:
        graph: The model's graph.
        seconds: Gives a kernel's time for each number of inputs and outputs.
        whole: The seconds that the model takes.
        floats: The modules that a quantized model leaves in float. Later changes to it count too.
        call_counts: For a workload, how often and on what shapes it runs each module.
        resizes: Whether layers may change size. If not, each is timed only as it is.
    """

    step = STEP

    def __init__(
        self,
        graph: Graph,
        seconds: Callable[[Kernel, list[tuple[int, int]]], list[float]],
        whole: float,
        floats: Collection[str] = (),
        call_counts: CallCounts | None = None,
        resizes: bool = True,
    ) -> None:
        self.graph, self.seconds, self.floats, self.call_counts = graph, seconds, floats, call_counts
        self._sizes = _grid if resizes else lambda most: [most]
        self._surface = cache(self._measure)
        self._recorded = Counter(call.module for call in graph.traces[0].calls)
        ops = [op for op in graph.traces[0].ops if any(value.from_input for value in op.inputs)]
        kernels = {op: found for op in ops if (found := kernel_of(graph, op))}
        measured = [self._kernel_charge(op, *found) for op, found in track(kernels.items(), "Timing layers")]
        rest = [count for op in ops if op not in kernels for count in self._work(op)]
        self.unit = 1.0  # so that charges are in seconds until their sum is known
        in_kernels = sum(float(found.at({})) for found in measured)
        in_rest = max(whole - in_kernels, _LEAST_REST * whole) if rest else 0.0
        self.unit = in_kernels + in_rest or 1.0
        rate = in_rest / self.unit / (total(rest, {}) or 1)
        self.charges: Sequence[Charge] = [*measured, *(charge(count, rate) for count in rest)]

    def surface(self, layer: Layer, kernel: Kernel, inputs: int, outputs: int) -> Surface:
        """Return the cost of one of a layer's kernels, as a function of its inputs and outputs."""
        return partial(self._share, layer.name, self._runs(layer.ops[0], kernel, inputs, outputs))

    def _share(self, module: str, surface: Surface, inputs: Any, outputs: Any) -> Any:
        return surface(inputs, outputs) * (_FLOAT_PENALTY if module in self.floats else 1) / self.unit

    def _kernel_charge(self, op: Op, kernel: Kernel, *axes: Any) -> Charge:
        inputs, outputs = (Length.of(self.graph, axis) for axis in axes)
        surface = self._runs(op, kernel, inputs.full, outputs.full)

        def at(widths: Widths) -> Any:
            return self._share(op.module, surface, inputs(widths), outputs(widths))

        return Charge(op, list(inputs.slopes | outputs.slopes), at)

    def _runs(self, op: Op, kernel: Kernel, inputs: int, outputs: int) -> Surface:
        """Return the seconds of an op's kernel, or of all its runs in the workload, by its widths."""
        if self.call_counts is None:
            return self._surface(kernel, inputs, outputs)
        runs = defaultdict[Kernel, float](float)
        for size, times in self._calls(op):
            rows = (max(1, round(kernel.places[0] * size)), *kernel.places[1:])
            runs[kernel._replace(places=rows)] += times
        surfaces = [(times, self._surface(run, inputs, outputs)) for run, times in runs.items()]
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
        macs = [(size * factor / _MACS_PER_VALUE, axes) for factor, axes in self.graph.facts[op].macs]
        overhead = Count(op, _CALL * sum(times for _, times in calls), ())
        return [overhead, *(count_of(self.graph, op, *term) for term in (*made, *macs))]

    def _measure(self, kernel: Kernel, inputs: int, outputs: int) -> Surface:
        """Time a kernel along its inputs and along its outputs. Past an overhead, the two lines multiply."""
        n, m = self._sizes(inputs), self._sizes(outputs)
        if kernel.depthwise:
            line = self.seconds(kernel, [(size, size) for size in m])
            return lambda _, outputs: np.interp(outputs, m, line)
        sizes = [*((size, outputs) for size in n), *((inputs, size) for size in m), (n[0], m[0])]
        seconds = np.array(self.seconds(kernel, sizes))
        overhead = min(seconds[-1], 0.9 * seconds[:-1].min())
        by_inputs, by_outputs = np.split(seconds[:-1] - overhead, [len(n)])
        lines = (n, by_inputs / by_inputs[-1]), (m, by_outputs)
        return lambda *at: (
            overhead + prod(np.interp(size, *line) for size, line in zip(at, lines, strict=True))
        )


def _grid(most: int) -> list[int]:
    """Return the widths to time: the first multiples of a step, then four to each doubling, and `most`."""
    step = STEP if most <= 16 * STEP else 2 * STEP
    counts = (k for k in range(1, -(-most // step)) if k < 16 or k % 2 ** (k.bit_length() - 3) == 0)
    return [*(k * step for k in counts), most]
