"""The original in its runtime, against which smaller models are timed."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import nn

from thinner.backends import Data, LatencyCost, LatencyTable, Runtime, Served
from thinner.backends.pytorch import Own
from thinner.backends.table import Lookup
from thinner.backends.workload import Generate, Tally, tally
from thinner.core.batches import Batch
from thinner.core.distributed import broadcast, is_main
from thinner.core.errors import ThinnerError
from thinner.core.timing import Times, cores_are_free, ratio_of, time_in_turn
from thinner.graph import Graph

_FEWER_THREADS = 1.25
"""The factor by which a speed-up on one thread may differ from that on several."""
_OWN_CORE, _SHARED_CACHES = 0.8, 1.05
"""With under this share of a core, other work also empties the caches, which moves a ratio by this factor."""


@dataclass
class LatencyHarness:
    """An int8 model is fitted to `data`. With a `foreign` table, the model is for another machine."""

    runtime: Runtime
    model: nn.Module
    example: Batch
    data: Data | None = None
    remote_table: LatencyTable | None = None
    fold: Callable[[nn.Module], nn.Module] | None = None
    """Folds a model's norms, if that is allowed."""
    floats: list[str] = field(default_factory=list, init=False)
    """The modules that an int8 model leaves in float."""
    disturbed: bool = field(default=False, init=False)
    """Whether the threads of the last timing had to share their cores."""
    waited: bool = field(default=False, init=False)
    """Whether it spent much of its time waiting for a core."""

    @cached_property
    def original(self) -> Served:
        """As it came, in its own precision."""
        return self.runtime.serve(self.model, self.example)

    @cached_property
    def lookup(self) -> Lookup:
        """The times of kernels."""
        return Lookup(self.runtime, self.model, self.remote_table)

    @cached_property
    def uncut(self) -> tuple[float, float]:
        """The original's seconds, and what folding or int8 makes of them before anything is removed."""
        if self.remote_table and self.remote_table.original:
            return self.remote_table.original, max(self.remote_table.anchors)[1]
        model = self.prepare(self.model)
        same = model is self.model and not self.runtime.int8
        before, after = self.time_pair(self.original if same else self.serve(model, mock=True), precise=False)
        return float(np.median(before)), float(np.median(before if same else after))

    @cached_property
    def tally(self) -> Tally | None:
        """What the workload runs, if there is one."""
        return tally(self.model, self.example, self.runtime.workload) if self.runtime.workload else None

    def first_tokens(self, small: nn.Module) -> list[float] | None:
        """If the workload is generation, the original's and another's seconds to the first token."""
        if not isinstance(self.runtime.workload, Generate):
            return None
        runtime = replace(self.runtime, workload=Generate(1))
        stopwatches = [runtime.serve(model, self.example).stopwatch for model in (self.model, small)]
        return np.median(time_in_turn(stopwatches), axis=1).tolist()

    def cost(self, graph: Graph) -> LatencyCost:
        """Time, as a share of the uncut model's."""
        return LatencyCost(graph, self.lookup, self.uncut[1], self.floats, self.tally)

    def check(self) -> None:
        """Refuse a model that the runtime cannot run."""
        dtypes = {p.dtype for p in self.model.parameters() if p.is_floating_point()}
        if self.runtime.int8 and dtypes != {torch.float32}:
            raise ThinnerError("precision='int8' starts from float32. Pass model.float(), and data to match.")
        if self.remote_table and self.runtime.folds and not self.fold:
            raise ThinnerError(
                "A table for PyTorch counts on folding BatchNorm, which portable=True rules out. "
                "Compress on the other machine, or leave out portable."
            )
        _ = self.tally
        self.original.stopwatch()

    def spare(self, floats: Collection[str]) -> None:
        """Leave these modules in float from now on."""
        self.floats[:] = floats

    def prepare(self, model: nn.Module) -> nn.Module:
        """The model in the form that suits the runtime."""
        return self.fold(model) if self.fold and self.runtime.folds else model

    def serve(
        self, model: nn.Module, floats: Collection[str] | None = None, *, mock: bool = False, lost: float = 0
    ) -> Served:
        """Load a model, which has `lost` so much, in the precision asked for.

        A `mock` will only be timed, so it needs no care.
        """
        if not self.runtime.int8:
            return self.runtime.serve(model, self.example, check=not mock)
        data = self.data._replace(lost=lost) if self.data and not mock else None
        return self.runtime.quantize(model, self.example, self.floats if floats is None else floats, data)

    def time_pair(self, served: Served, *, precise: bool = True) -> Times:
        """The original's times and the other's, taken in turn by the main process."""
        stopwatches = self.original.stopwatch, served.stopwatch
        start, used = time.perf_counter(), time.process_time()
        times = time_in_turn(stopwatches, precise=precise) if is_main() else np.empty(0)
        waited = time.process_time() - used < _OWN_CORE * (time.perf_counter() - start)
        disturbed = is_main() and self._on_cpu and not cores_are_free(self.runtime.threads)
        self.waited, self.disturbed = broadcast((waited, disturbed))
        return broadcast(times)

    @property
    def doubt(self) -> float:
        """The factor by which other work may have put the last ratio off, beyond its own scatter."""
        if self.disturbed:
            return self.runtime.threads
        if not self._on_cpu:
            return 1
        return _FEWER_THREADS if self.runtime.crowded else _SHARED_CACHES if self.waited else 1

    @property
    def _on_cpu(self) -> bool:
        return self.runtime.device(self.model) == "cpu" and not isinstance(self.runtime, Own)

    def speedup_of(self, mock: nn.Module) -> float:
        """How many times as fast as the original a model is."""
        return ratio_of(*self.time_pair(self.serve(self.prepare(mock), mock=True)))[1]
