"""Timing candidate models against the original, in the back end that will serve them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from torch import nn

from thinner.backends.backend import Artifact, Backend, BuildOptions
from thinner.backends.contention import Contention
from thinner.backends.latency_cost import LatencyCost
from thinner.backends.table import KernelTimes, LatencyTable
from thinner.backends.workload import CallCounts, Generate, count_calls
from thinner.core.batches import Batch
from thinner.core.errors import ThinnerError
from thinner.core.timing import Times, ratio_of, time_in_turn
from thinner.graph import Graph
from thinner.quantization import Precision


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
    floats: list[str] = field(default_factory=list, init=False)
    """The modules that a quantized model leaves in float."""

    def __post_init__(self) -> None:
        self._shares_cpu = self.backend.device(self.model) == "cpu" and not self.backend.has_own_clock
        self.contention = self.backend.contention if self._shares_cpu else Contention()
        """What other work did to the last timing."""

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
        return self.backend.build(self.model, self.example, BuildOptions())

    @cached_property
    def kernel_times(self) -> KernelTimes:
        """The times of single layers in this back end."""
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

    def cost(self, graph: Graph) -> LatencyCost:
        """Return the cost that is time, as a share of the time of the model with nothing removed."""
        resizes = self.backend.ways is None or not {"channels", "rank"}.isdisjoint(self.backend.ways)
        seconds = partial(self.kernel_times.seconds, precision=self.precision)
        return LatencyCost(graph, seconds, self.baseline_seconds[1], self.floats, self.call_counts, resizes)

    def in_float(self) -> "LatencyHarness":
        """Return a harness like this one that does not quantize."""
        return replace(self, options=replace(self.options, precision=None))

    def leave_in_float(self, modules: Collection[str]) -> None:
        """Leave just these modules in float from now on, in the costs that were made before too."""
        self.floats[:] = modules

    def prepare(self, model: nn.Module) -> nn.Module:
        """Fold a model's norms, if that is allowed and makes it faster here."""
        return self.fold(model) if self.fold and self.backend.folds_norms else model

    def build(
        self,
        model: nn.Module,
        floats: Collection[str] | None = None,
        *,
        mock: bool = False,
        damage: float = 0,
    ) -> Artifact:
        """Build a model in the precision that was asked for. The arguments are those of `BuildOptions`."""
        options = replace(self.options, floats=self.floats if floats is None else floats, damage=damage)
        if mock:
            options = replace(options, mock=True, calibration=None)
        build = self.backend.quantize if self.precision else self.backend.build
        return build(model, self.example, options)

    def time_pair(self, artifact: Artifact, *, precise: bool = True) -> Times:
        """Return the original's times and an artifact's, which the main process takes in turn."""
        timing = partial(time_in_turn, (self.original.stopwatch, artifact.stopwatch), precise=precise)
        times, contention = self.contention.watch(timing, self.backend.threads if self._shares_cpu else 1)
        if self._shares_cpu:
            self.contention = contention
        return times

    def speedup_of(self, mock: nn.Module) -> float:
        """Return how many times as fast as the original a model of these sizes is."""
        return ratio_of(*self.time_pair(self.build(self.prepare(mock), mock=True)))[1]

    def first_token_seconds(self, model: nn.Module) -> list[float] | None:
        """Return the original's and a model's seconds to the first token, if the workload is generation."""
        if not isinstance(self.backend.workload, Generate):
            return None
        single = replace(self, backend=self.backend.replace(workload=Generate(1)))
        stopwatches = single.original.stopwatch, single.build(model, self.floats, mock=True).stopwatch
        return np.median(time_in_turn(stopwatches), axis=1).tolist()
