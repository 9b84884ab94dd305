"""The jobs that run a program on inputs of one shape, and the memory between them."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import groupby
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from thinner.kernels.codegen import driver, micro
from thinner.kernels.codegen.tables import divide, pieces_of
from thinner.kernels.codegen.target import CpuTarget
from thinner.kernels.images import POINTWISE, Buffer, Grid, Image, Reading, Shape, UnsupportedInput, windows
from thinner.kernels.layer import Matrix

MARGIN = 128
"""Floats at both ends of the arena, so that a gather can always load whole vectors there."""
_LENT = range(2**15, 2**24)
"""The sizes of the results that are worth keeping, and not too large to keep."""
_arenas = threading.local()
_returned: deque[Tensor] = deque(maxlen=6)


class _Job(NamedTuple):
    operands: dict[str, Image]
    fields: dict[str, Any]
    call: Callable[..., Tensor] | None = None
    """If set, torch does the job."""


class JobSchedule:
    """Jobs are added in order, and `finish` makes it callable. All but the results lie in one arena."""

    def __init__(self, target: CpuTarget, threads: int) -> None:
        self.target, self.lanes, self.threads = target, target.lanes, threads
        self.spent: set[Buffer] = set()
        """Buffers that a product may overwrite with its sums, once it has added them."""
        self._jobs: list[_Job] = []
        self._forms: dict[tuple[Image, str], Image] = {}
        self._slots, self._panel = 1, 0

    def given(self, shape: Shape, strides: Shape, size: int) -> Image:
        """Declare the next input: (batch, channels, height, width), with `size` floats from its first on."""
        grid = Grid((shape[0], *shape[2:]), (strides[0], *strides[2:]))
        return Image(self._in_slot(Buffer(size)), shape[1], strides[1], grid)

    def planes(self, channels: int, shape: Shape) -> Image:
        """Reserve a new image in the kernels' layout."""
        pitch = pitch_for(prod(shape))
        return Image(Buffer(channels * pitch), channels, pitch, Grid.flat(shape))

    def planar(self, x: Image) -> Image:
        """Return an image in the kernels' layout, converting it if need be."""
        if x.is_planar(self.lanes):
            return x
        if (x, "planar") not in self._forms:
            if x.is_channels_last:
                y = self.planes(x.channels, x.grid.shape)
                fill = self._vectors(y) * self.lanes
                self._transpose(x, y, (x.places, x.channels), (x.grid.step, y.pitch), fill)
            else:
                y = self.gather(x, Reading(windows, (x.grid, POINTWISE)), x.grid.shape)
            self._forms[x, "planar"] = y
        return self._forms[x, "planar"]

    def readable(self, x: Image) -> Image:
        """Return an image in a layout whose rows a gather can load."""
        return self.planar(x) if x.is_channels_last else x

    def channels_last(self, x: Image) -> Image:
        """Return an image with the channels of each place together."""
        if x.is_channels_last:
            return x
        if (x, "last") not in self._forms:
            y = Image(Buffer(x.channels * x.places), x.channels, 1, Grid.flat(x.grid.shape, x.channels))
            source = x if x.grid.step == 1 else self.planar(x)
            self._transpose(source, y, (x.channels, x.places), (source.pitch, x.channels), x.channels)
            self._forms[x, "last"] = y
        return self._forms[x, "last"]

    def gather(self, x: Image, reading: Reading, shape: Shape) -> Image:
        """Copy, for each channel, the planes that a reading lists."""
        fields = self._pieces(reading)
        y = self.planes(x.channels * fields["planes"], shape)
        operands = {"source": x, "target": y}
        self._add(operands, fields, kind=driver.GATHER, channels=x.channels, vectors=self._vectors(y))
        return y

    def product(
        self,
        matrix: Matrix,
        x: Image,
        shape: Shape,
        taps: Reading | Sequence[int],
        residual: Image | None = None,
    ) -> Image:
        """Apply a matrix with a column for each tap of each channel.

        Its values are gathered into a panel, a tile at a time, or else read in place at the offsets `taps`.
        """
        residual = residual and self.planar(residual)
        if residual and residual.buffer in self.spent and not residual.buffer.slot:
            self.spent.remove(residual.buffer)
            self._forms.pop((residual, "last"), None)
            y = residual
        else:
            y = self.planes(len(matrix.biases), shape)
        assert (x.channels, y.channels, y.grid.shape) == (matrix.channels, len(matrix.biases), shape)
        listed = not isinstance(taps, Reading) and list(taps) != [0]
        fields = divide(matrix, self.target, self._vectors(y), self.threads, listed)
        if isinstance(taps, Reading):
            line = -(-fields["vectors"] // fields["tiles"]) * self.lanes
            fields |= self._pieces(taps) | {"line": 4 * line, "offsets": 4 * line}
            self._panel = max(self._panel, fields["depth"] * matrix.taps * line)
        elif listed:
            fields["offsets"] = 4 * (np.arange(fields["depth"], dtype=np.int64)[:, None] * x.pitch + taps)
        else:
            fields["offsets"] = 4 * x.pitch
        operands = {"source": x, "target": y} | ({"residual": residual} if residual else {})
        self._add(operands, fields, kind=driver.PRODUCT, channels=x.channels)
        return y

    def in_torch(self, call: Callable[..., Tensor], channels: int, shape: Shape, *inputs: Image) -> Image:
        """Have torch make an image from others, all with their channels last."""
        operands = {str(number): self.channels_last(x) for number, x in enumerate(inputs)}
        y = Image(self._in_slot(Buffer(channels * prod(shape))), channels, 1, Grid.flat(shape, channels))
        self._jobs.append(_Job(operands | {"target": y}, {}, call))
        return y

    def finish(self, result: Image) -> None:
        """Lay out the memory. The result gets a tensor of its own in each call."""
        self._result, self._fresh = result, not result.buffer.slot
        if self._fresh:
            self._in_slot(result.buffer)
        self._size = _lay_out([[x.buffer for x in job.operands.values()] for job in self._jobs])
        self._panel += -self._panel % 16
        self._parts: list[Callable[[list[Any]], None]] = []
        self._table = np.zeros(len(self._jobs), driver.JOB)
        for in_torch, group in groupby(enumerate(self._jobs), lambda pair: bool(pair[1].call)):
            numbers, jobs = zip(*group, strict=True)
            if in_torch:
                self._parts += [partial(_in_torch, job) for job in jobs]
                continue
            for number, job in zip(numbers, jobs, strict=True):
                self._write(self._table[number], job)
            self._parts.append(partial(self._native, self._table[numbers[0] :].ctypes.data, len(jobs)))

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        """Run the jobs, and return the result as (batch, channels, height, width)."""
        scratch = arena(self._size + self.threads * self._panel)
        tensors: list[Any] = [scratch, *inputs, *[None] * (self._slots - 1 - len(inputs))]
        if self._fresh:
            tensors[-1] = lend(self._result.buffer.size)
        for part in self._parts:
            part(tensors)
        return _view(self._result, tensors)

    def _native(self, table: int, count: int, tensors: list[Any]) -> None:
        starts = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        driver.run(table, count, starts[0] + 4 * self._size, 4 * self._panel, starts, self.threads)

    def _write(self, record: Any, job: _Job) -> None:
        for name, x in job.operands.items():
            record[name], record[f"{name}_slot"] = 4 * x.buffer.offset, x.buffer.slot
            record[f"{name}_pitch"] = 4 * x.pitch
        source = job.operands["source"].buffer
        record["extent"] = 4 * (source.size if source.slot else self._size + MARGIN)
        for name, value in job.fields.items():
            record[name] = value.ctypes.data if isinstance(value, np.ndarray) else value

    def _add(self, operands: dict[str, Image], fields: dict[str, Any], **more: Any) -> None:
        if max(x.buffer.size for x in operands.values()) >= 2**31:
            raise UnsupportedInput
        self._jobs.append(_Job(operands, fields | more | {"width": 4 * self.lanes}))

    def _transpose(self, x: Image, y: Image, shape: Shape, pitches: tuple[Any, int], fill: int) -> None:
        fields = {"source_pitch": 4 * pitches[0], "target_pitch": 4 * pitches[1], "fill": fill}
        fields |= {"places": shape[0], "channels": shape[1], "vectors": -(-shape[1] // self.lanes)}
        kernel = micro.compiled(micro.transpose, self.target)
        self._add({"source": x, "target": y}, fields, kind=driver.TRANSPOSE, transpose=kernel)

    def _pieces(self, reading: Reading) -> dict[str, Any]:
        kernel = micro.compiled(micro.gather, self.target, reading.step)
        return _tables_of(reading, self.lanes) | {"gather": kernel}

    def _vectors(self, x: Image) -> int:
        return -(-x.places // self.lanes)

    def _in_slot(self, buffer: Buffer) -> Buffer:
        buffer.slot, self._slots = self._slots, self._slots + 1
        return buffer


def pitch_for(places: int) -> int:
    """Return a plane's floats: an odd number of cache lines, so that planes spread over the cache's sets."""
    return (-(-places // 16) | 1) * 16


@lru_cache(maxsize=64)
def _tables_of(reading: Reading, lanes: int) -> dict[str, Any]:
    sources = reading.sources(*reading.arguments)
    pieces, starts = pieces_of(sources, lanes, reading.step)
    return {"pieces": pieces, "starts": starts, "planes": len(sources)}


def _view(x: Image, tensors: list[Any]) -> Tensor:
    tensor, (batch, *sides), (step, *steps) = tensors[x.buffer.slot], *x.grid
    offset = tensor.storage_offset() + x.buffer.offset
    return tensor.as_strided((batch, x.channels, *sides), (step, x.pitch, *steps), offset)


def _in_torch(job: Any, tensors: list[Any]) -> None:
    *inputs, y = job.operands.values()
    result = job.call(*(_view(x, tensors) for x in inputs))
    tensors[y.buffer.slot] = result.contiguous(memory_format=torch.channels_last)


def _lay_out(uses: list[list[Buffer]]) -> int:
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
    """Return this thread's scratch memory, which all schedules share. Fresh pages are slow to touch."""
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
