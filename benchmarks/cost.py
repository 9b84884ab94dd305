"""MACs, time and memory, measured without thinner."""

import time
from collections.abc import Callable
from functools import partial
from threading import Event, Thread
from typing import Self, TypeVar

import psutil
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.tasks import Inputs, Task, call

T = TypeVar("T")


def first_sample(task: Task) -> Inputs:
    """The first calibration sample as a batch of one. Text keeps the padding of its batch."""
    batch = task.calibration[0]
    return {key: value[:1] for key, value in batch.items()} if isinstance(batch, dict) else batch[:1]


@torch.no_grad()
def count_macs(model: nn.Module, inputs: Inputs) -> int:
    """The MACs of one call. Attention runs as matrix products, as the counter misses the fused kernel."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        call(model.eval(), inputs)
    return counter.get_total_flops() // 2


def share_of_macs(model: nn.Module, task: Task) -> float:
    """The share of the original's MACs that `model` keeps."""
    sample = first_sample(task)
    return count_macs(model, sample) / count_macs(task.model, sample)


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """What `work` returns, and the seconds that it took."""
    start = time.perf_counter()
    return work(), time.perf_counter() - start


class PeakMemory(Thread):
    """Watches the resident bytes of this process while it is entered."""

    most = 0

    def __enter__(self) -> Self:
        self._done = Event()
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self.join()

    def run(self) -> None:
        while not self._done.wait(0.1):
            self.most = max(self.most, psutil.Process().memory_info().rss)


@torch.no_grad()
def forward_seconds(task: Task, batches: int = 8) -> float:
    """The time of one pass of the original over the calibration data, from so many batches all along it."""
    some = task.calibration[:: max(1, len(task.calibration) // batches)]
    call(task.model, some[0])
    quickest = (min(timed(partial(call, task.model, batch))[1] for _ in range(2)) for batch in some)
    return sum(quickest) * len(task.calibration) / len(some)
