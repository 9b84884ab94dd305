"""Trying a limit in a process of its own, under a cap on memory and CPU time.

assert "the limit is" in refusal(lambda: thinner.load(folder, Net()))
"""

import gc
import importlib._bootstrap
import math
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

import psutil
import pytest
import torch

from thinner.core.errors import ThinnerError

IMPORT_SECONDS = 20
"""The CPU time that the process gets for its imports before the system kills it."""
PATIENCE = 300
"""How long to wait, in seconds, for a process that neither ends nor computes."""


def refusal(call: Callable[[], object], *, seconds: float = 5.0, memory: int = 2**30) -> str:
    """Return the message of the ThinnerError that `call` raises in a forked process.

    The test fails if the call returns or raises anything else, if it needs over `memory` more bytes of
    address space, or if it takes over `seconds` of CPU time, not counting its imports.
    """
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a cap on the address space")
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_run, args=(call, seconds, memory, writer))
    process.start()
    writer.close()
    try:
        assert reader.poll(PATIENCE), "the call hangs"
        refused, message, spent = reader.recv()
    except EOFError:
        process.join()
        pytest.fail(f"the call was killed with status {process.exitcode}, as happens past a cap")
    finally:
        process.kill()
        process.join()
    assert refused, message
    assert spent <= seconds, f"the refusal took {spent:.1f} s of CPU time: {message}"
    return message


def _run(call: Callable[[], object], seconds: float, memory: int, writer: Connection) -> None:
    import resource

    torch.set_num_threads(1)  # a forked process has none of its parent's worker threads
    gc.freeze()  # or a collection would walk, and so copy, all that earlier tests left in the parent
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + memory,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (math.ceil(seconds) + IMPORT_SECONDS,) * 2)
    importing = _time_imports()
    start = time.process_time()
    try:
        call()
        refused, message = False, "the call was not refused"
    except ThinnerError as error:
        refused = not isinstance(error.__context__, MemoryError)
        message = str(error) if refused else traceback.format_exc(limit=-20)
    except BaseException:
        refused, message = False, traceback.format_exc(limit=-20)
    writer.send((refused, message, time.process_time() - start - sum(importing)))


def _time_imports() -> list[float]:
    """Return a list to which every later import adds its CPU seconds."""
    spent: list[float] = []
    find_and_load = importlib._bootstrap._find_and_load

    def timed(*args: object) -> object:
        start, count = time.process_time(), len(spent)
        try:
            return find_and_load(*args)
        finally:
            spent[count:] = [time.process_time() - start]  # which includes the imports nested in it

    importlib._bootstrap._find_and_load = timed
    return spent
