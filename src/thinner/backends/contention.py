"""What other work on the machine does to a timing, and how far the measured speed-up may be off for it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from thinner.core.distributed import broadcast, is_main
from thinner.core.timing import Times, cores_are_free, quiet_rounds, ratio_of

_FEWER_THREADS = 1.25
"""The factor by which a speed-up on one thread may differ from that on several."""
_OWN_CORE, _SHARED_CACHES = 0.8, 1.05
"""With under this share of a core, other work also empties the caches, which moves a ratio by this factor."""


@dataclass(frozen=True)
class Contention:
    """How other work got in the way of a timing on the CPU. The defaults describe a quiet machine."""

    single_thread: bool = False
    """Whether one thread is timed in place of torch's several, because the other cores are taken."""
    waited: bool = False
    """Whether the timing spent much of its time waiting for a core."""
    sharing_threads: int = 0
    """How many threads were timed, if they had to share their cores."""
    drift: float = 1.0
    """The factor between the speed-up in the quiet rounds and that in all."""

    @classmethod
    def choose_threads(cls) -> tuple[int, "Contention"]:
        """Return the threads to time with by default: torch's number if their cores are free, or else one."""
        threads = torch.get_num_threads()
        return (threads, cls()) if cores_are_free(threads) else (1, cls(single_thread=True))

    def watch(self, timing: Callable[[], Times], threads: int) -> tuple[Times, "Contention"]:
        """Take times in the main process. Every process gets the quiet rounds, and the contention."""
        if not is_main():
            return broadcast((np.empty(0), self))
        start, used = time.perf_counter(), time.process_time()
        times = timing()
        waited = time.process_time() - used < _OWN_CORE * (time.perf_counter() - start)
        sharing = 0 if cores_are_free(threads) else threads
        quiet = quiet_rounds(times)
        low, high = sorted(ratio_of(rounds[0], rounds[-1])[1] for rounds in (quiet, times))
        return broadcast((quiet, replace(self, waited=waited, sharing_threads=sharing, drift=high / low)))

    @property
    def doubt(self) -> float:
        """The factor by which a speed-up may be off, beyond its own scatter."""
        if self.sharing_threads:
            return self.sharing_threads
        return max(self.drift, _FEWER_THREADS if self.single_thread else _SHARED_CACHES if self.waited else 1)

    def notes(self) -> list[str]:
        """Return what the report should say of it."""
        if self.single_thread:
            how = "so one thread was timed"
        elif self.sharing_threads:
            how = "which disturbs the timing of several threads"
        else:
            return []
        return [f"Other work held the cores, {how}, and the speed's interval is wider for that."]
