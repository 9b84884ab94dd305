"""Memory that is used again and again: touching fresh pages can take longer than a sparse layer."""

import threading
import weakref
from collections import deque
from contextlib import suppress

import torch
from torch import Tensor

from thinner.kernels.images import Buffer

MARGIN = 128
"""Floats at both ends of the arena, so that a gather can always load whole vectors there."""
_LENT = range(2**15, 2**24)
"""The sizes of the results that are worth keeping, and not too large to keep."""
_arenas = threading.local()
_returned: deque[Tensor] = deque(maxlen=6)


def lay_out(uses: list[list[Buffer]]) -> int:
    """Give each of the arena's buffers the first gap that is free from its first job to its last."""
    last = {buffer: number for number, buffers in enumerate(uses) for buffer in buffers if not buffer.slot}
    live: list[Buffer] = []
    size = MARGIN
    for number, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer in last and buffer not in live:
                buffer.offset = MARGIN
                for other in sorted(live, key=lambda other: other.offset):
                    if other.offset < buffer.offset + buffer.size:
                        buffer.offset = other.offset + other.size + -other.size % 16
                live.append(buffer)
                size = max(size, buffer.offset + buffer.size + -buffer.size % 16)
        live = [buffer for buffer in live if last[buffer] > number]
    return size


def arena(size: int) -> Tensor:
    """Return this thread's scratch memory, which all schedules share."""
    tensor = getattr(_arenas, "tensor", None)
    if tensor is None or tensor.numel() < size + MARGIN:
        tensor = _arenas.tensor = _empty(size + MARGIN).zero_()
    return tensor


def lend(size: int) -> Tensor:
    """Return memory for a result, which is taken back once no tensor refers to it."""
    if size not in _LENT:
        return torch.empty(size, dtype=torch.float32, device="cpu")
    block = _take(size)
    array = block.numpy()
    weakref.finalize(array, _returned.append, block)
    return torch.from_numpy(array)


def _take(size: int) -> Tensor:
    with suppress(IndexError):  # another thread took the last
        for _ in range(len(_returned)):
            if (block := _returned.pop()).numel() == size:
                return block
            _returned.appendleft(block)
    return _empty(size)


def _empty(size: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(size, dtype=torch.float32, device="cpu")
