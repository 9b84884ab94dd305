"""Timing several pieces of work in turn, so that a noisy machine slows them all alike."""

import os
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import inf
from statistics import fmean
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

if sys.platform == "linux":
    import resource

Stopwatch: TypeAlias = Callable[[], float]
"""Does some work once, and returns the seconds that it took."""
Times: TypeAlias = NDArray[np.float64]

_FEWEST, _MOST, _SECONDS = 7, 101, 0.3
_STEADY, _PATIENCE = 0.015, 6.0
"""Precise timing goes on until the ratio's interval is within this share of it, or for so many seconds."""
_QUIET, _WAIT = 1.06, 20.0
"""A turn is quiet up to this factor over its usual time. Precise timing waits so many seconds for some."""
_CALLS, _TURN = 16, 0.1
"""A turn is so many calls, or fewer if they take more seconds than this."""
_PROBE, _FREE = 0.04, 0.8
"""Cores are free if, over so many seconds, busy threads get this share of one each."""


def time_in_turn(stopwatches: Sequence[Stopwatch], *, precise: bool = False, usual: float = inf) -> Times:
    """Run the stopwatches in turn, and return their seconds in the shape (stopwatches, rounds).

    Each turn counts its quickest call: the caches take several to fill, and any may be interrupted. `usual`
    is what the first stopwatch takes on a quiet machine, if that is known.
    """
    for stopwatch in stopwatches:
        stopwatch()
    rounds: list[list[float]] = []
    start = time.perf_counter()

    def goes_on() -> bool:
        spent = time.perf_counter() - start
        if len(rounds) < _FEWEST or (spent < _SECONDS and len(rounds) < _MOST):
            return True
        if precise and spent < _WAIT and sum(first <= _QUIET * usual for first, *_ in rounds) < _FEWEST:
            return True
        if not precise or spent > _PATIENCE:
            return False
        low, middle, high = ratio_of(*quiet_rounds(np.array(rounds).T[[0, -1]]))
        return high - low > _STEADY * middle

    while goes_on():
        rounds.append([_turn(stopwatch) for stopwatch in stopwatches])
    return np.array(rounds).T


def quiet_rounds(times: Times) -> Times:
    """Return the rounds in which nothing ran much slower than at its best, or else the nearest to that.

    Other work on a shared cache can slow one model by a half and the other by a fifth, for many seconds.
    """
    slowness = (times / times.min(1, keepdims=True).clip(min=1e-12)).max(0)
    return times[:, slowness <= max(_QUIET, np.sort(slowness)[:_FEWEST].max())]


def quickest(works: Sequence[Callable[[], Any]], device: torch.device, rounds: int = 5) -> list[float]:
    """Return the least seconds of each of some short pieces of work, which take turns."""
    times = [[seconds_of(work, device) for work in works] for _ in range(rounds)]
    return [min(seconds) for seconds in zip(*times, strict=True)]


def ratio_of(before: Times, after: Times) -> tuple[float, float, float]:
    """Return the median ratio of paired times, between the ends of its 95% interval."""
    ratios = np.sort(before / after)
    edge = max(0, int(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5))
    return float(ratios[edge]), float(np.median(ratios)), float(ratios[-1 - edge])


def seconds_of(work: Callable[[], Any], device: torch.device) -> float:
    """Do some work once, and return the seconds that the device took over it."""
    if device.type == "cpu":
        return _seconds_on_cpu(work)
    first, last = (torch.Event(device, enable_timing=True) for _ in range(2))
    torch.accelerator.synchronize(device)
    first.record()
    work()
    last.record()
    last.synchronize()
    return first.elapsed_time(last) / 1000


def cores_are_free(threads: int) -> bool:
    """Return whether so many threads can run at once without waiting for other work. One never has to."""
    threads = min(threads, len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)
    if threads < 2:
        return True

    def share_of_a_core(start: float) -> float:
        block, used = bytes(2**20), time.thread_time()
        while time.perf_counter() - start < _PROBE:
            zlib.crc32(block)  # it lets go of the interpreter's lock
        return (time.thread_time() - used) / _PROBE

    with ThreadPoolExecutor(threads) as pool:
        tries = (fmean(pool.map(share_of_a_core, [time.perf_counter()] * threads)) for _ in range(3))
        return any(share > _FREE for share in tries)


def _seconds_on_cpu(work: Callable[[], Any]) -> float:
    """Return the wall time, less what other processes took of it.

    A long call is pre-empted more surely than a short one, which would flatter the smaller model. Unless the
    work itself has slept, it needs no longer on a quiet machine than the processor time that it used.
    """
    (slept, preempted), used, start = _switches(), time.process_time(), time.perf_counter()
    work()
    seconds, used, after = time.perf_counter() - start, time.process_time() - used, _switches()
    return min(seconds, used) if after[0] == slept and after[1] > preempted else seconds


def _switches() -> tuple[int, int]:
    """Count how often this thread gave up its core, and how often it was pre-empted. Only Linux tells."""
    if sys.platform != "linux":
        return 0, 0
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_nvcsw, usage.ru_nivcsw


def _turn(stopwatch: Stopwatch) -> float:
    seconds = [stopwatch()]
    while len(seconds) < _CALLS and sum(seconds) < _TURN:
        seconds.append(stopwatch())
    return min(seconds)
