"""Running a list of jobs in one call, on the threads of torch's own OpenMP pool."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import carray, cfunc, njit, types
from numba.extending import intrinsic

from thinner.core.torch_private import EXTENSION_FILE

PRODUCT, GATHER, TRANSPOSE = range(3)

_OPERANDS = [f"{name}{part}" for name in ("source", "target", "residual") for part in ("", "_slot", "_pitch")]
_FIELDS = {
    "of any": "kind channels vectors width",
    "of a product": "wide narrow tiles chunks chunk blocks depth segments offsets biases scales",
    "of a gather, or a product that gathers": "gather pieces starts planes line extent",
    "of a transposition": "transpose places fill",
}
JOB = np.dtype([(name, np.int64) for name in _OPERANDS + " ".join(_FIELDS.values()).split()])
"""An operand is an offset into the memory of a slot. The rest are sizes, and addresses of code or tables."""

_JOBS, _COUNT, _PANELS, _PANEL, _RANK, _TEAM, _BARRIER, _SLOTS = range(8)
"""The start of a frame, which is all that a call passes. The address of each slot follows."""
_CHANNELS = 16
"""A gather copies so many channels at a time, so that what one piece fetches is still near for the next."""


def cached(decorator: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Give one of Numba's decorators a cache on disk, wherever there is a folder to write to."""

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return decorator(cache=True, error_model="numpy")(function)
        except RuntimeError:
            return decorator(error_model="numpy")(function)

    return decorate


def _call(typing: Any, address: Any, arguments: Any) -> Any:
    """Call the machine code at an address on a tuple of 64-bit integers. It may return a C int."""

    def write(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        values = [builder.extract_value(given[1], index) for index in range(len(arguments))]
        kind = ir.FunctionType(ir.IntType(32), [ir.IntType(64)] * len(values))
        return builder.call(builder.inttoptr(given[0], kind.as_pointer()), values)

    return types.int32(types.int64, arguments), write


def _pointer(typing: Any, address: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.inttoptr(given[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), write


call: Any = intrinsic(_call)
pointer: Any = intrinsic(_pointer)
jit = cached(partial(njit, nogil=True))


@njit(inline="always")
def _gather(job: Any, frame: Any, vectors: Any, first: int, count: int, target: Any) -> None:
    """Copy a range of vectors of `count` channels, to a target that is an address and two pitches."""
    starts = carray(pointer(job.starts), job.vectors + 1, np.int64)
    begin, end, low = starts[vectors[0]], starts[vectors[1]], frame[_SLOTS + job.source_slot]
    source = low + job.source + first * job.source_pitch, job.source_pitch, low, low + job.extent
    call(job.gather, (end - begin, job.pieces + 16 * begin, count, *source, *target))


@njit(inline="always")
def _product(job: Any, frame: Any, task: int, panel: int) -> None:
    """One tile of one chunk of the rows, block by block of the input's channels."""
    tile, chunk = divmod(task, job.chunks)
    start, stop = tile * job.vectors // job.tiles, (tile + 1) * job.vectors // job.tiles
    kernel = job.narrow if stop - start == job.vectors // job.tiles else job.wide
    row, left = chunk * job.chunk, start * job.width
    target = frame[_SLOTS + job.target_slot] + job.target + row * job.target_pitch + left
    residual = frame[_SLOTS + job.residual_slot] + job.residual + row * job.residual_pitch + left
    residual *= job.residual_pitch > 0
    segments = carray(pointer(job.segments), (job.chunks, job.blocks, 3), np.int64)
    for block in range(job.blocks):
        groups, first = segments[chunk, block, 0], block * job.depth
        source = frame[_SLOTS + job.source_slot] + job.source + first * job.source_pitch + left
        if groups and job.gather:
            source, count = panel, min(job.depth, job.channels - first)
            _gather(job, frame, (start, stop), first, count, (panel - left, job.planes * job.line, job.line))
        weights = groups, segments[chunk, block, 1], segments[chunk, block, 2], job.offsets, source
        sums = target, job.target_pitch, residual, job.residual_pitch
        call(kernel, (*weights, *sums, job.biases + 4 * row, job.scales + 4 * row))


@njit(inline="always")
def _share(count: int, rank: int, team: int) -> tuple[int, int]:
    return count * rank // team, count * (rank + 1) // team


@cached(partial(cfunc, types.void(types.CPointer(types.int64))))
def _work(frame: Any) -> None:
    """One thread's part of each job."""
    rank = call(frame[_RANK], ()) if frame[_TEAM] else 0
    team = call(frame[_TEAM], ()) if frame[_TEAM] else 1
    jobs = carray(pointer(frame[_JOBS]), frame[_COUNT], JOB)
    for number in range(len(jobs)):
        job = jobs[number]
        source = frame[_SLOTS + job.source_slot] + job.source
        target = frame[_SLOTS + job.target_slot] + job.target
        if number and team > 1:
            call(frame[_BARRIER], ())
        if job.kind == PRODUCT:
            start, stop = _share(job.tiles * job.chunks, rank, team)
            for task in range(start, stop):
                _product(job, frame, task, frame[_PANELS] + rank * frame[_PANEL])
        elif job.kind == GATHER:
            start, stop = _share(job.channels, rank, team)
            pitch = job.planes * job.target_pitch
            for first in range(start, stop, _CHANNELS):
                planes = target + first * pitch, pitch, job.target_pitch
                _gather(job, frame, (0, job.vectors), first, min(_CHANNELS, stop - first), planes)
        else:
            start, stop = _share(job.vectors, rank, team)
            for first in range(start * job.width // 4, stop * job.width // 4, job.width // 4):
                reads = source + 4 * first, job.source_pitch
                writes = target + first * job.target_pitch, job.target_pitch
                call(job.transpose, (job.places, job.channels - first, job.fill, *reads, *writes))


@cache
def _openmp() -> tuple[Any, list[int]] | None:
    """The function that forks torch's team of threads, and the addresses of those that its members call."""
    with suppress(OSError, AttributeError):
        library = ctypes.CDLL(EXTENSION_FILE)  # symbols are also sought in the libraries that it needs
        fork = library.GOMP_parallel
        fork.argtypes, fork.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
        inside = library.omp_get_thread_num, library.omp_get_num_threads, library.GOMP_barrier
        return fork, [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in inside]
    return None


def threads() -> int:
    """Return torch's number of threads, or 1 if its pool cannot be borrowed."""
    return torch.get_num_threads() if _openmp() else 1


def run(jobs: int, count: int, panels: int, panel: int, slots: Sequence[int], team: int) -> None:
    """Do the jobs at an address. Each member of the team has `panel` bytes from `panels` on to itself."""
    openmp = _openmp() if team > 1 else None
    numbers = jobs, count, panels, panel, *(openmp[1] if openmp else (0, 0, 0)), *slots
    frame = (ctypes.c_int64 * len(numbers))(*numbers)
    if openmp:
        openmp[0](_work.address, frame, team, 0)
    else:
        _work.ctypes(frame)
