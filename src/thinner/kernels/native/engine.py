"""Running a program, on inputs of any shape."""

from collections.abc import Sequence
from functools import lru_cache
from operator import mul

import torch
from torch import Tensor

from thinner.kernels import kernel_for
from thinner.kernels.codegen import driver
from thinner.kernels.codegen.schedule import JobSchedule
from thinner.kernels.codegen.target import CpuTarget, current
from thinner.kernels.images import Image, Shape, UnsupportedInput
from thinner.kernels.layer import SparseLayer, run_dense
from thinner.nn.sparse import Program

_SHAPES = 128
"""The schedules of so many shapes are kept."""
_SLACK = 64
"""No load reaches further past a tensor. Counting more would give each slice of a data set a schedule."""


class Engine:
    """A program's kernels, and a schedule for each shape that it has met."""

    def __init__(self, program: Program, layers: Sequence[SparseLayer]) -> None:
        self.program, self.layers = program, layers
        self.kernels = [kernel_for(layer) for layer in layers]
        self._schedule = lru_cache(_SHAPES)(self._plan)

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        """Run the program. Inputs that the kernels do not take go to torch, which may refuse them."""
        first, spatial = inputs[0], self.program.spatial
        try:
            tensors, forms = zip(*(_as_image(x, first, spatial) for x in inputs), strict=True)
            y = self._schedule(forms, current(), driver.threads())(tensors)
        except UnsupportedInput:
            return run_dense(self.program, self.layers, inputs)
        y = (y if first.ndim == 4 else y[0]) if spatial else y.permute(0, 2, 3, 1).view(*first.shape[:-1], -1)
        return y.contiguous() if self.program.layout == "plain" else y

    def _plan(
        self, forms: Sequence[tuple[Shape, Shape, int]], target: CpuTarget, threads: int
    ) -> JobSchedule:
        program, schedule = self.program, JobSchedule(target, threads)
        images = [schedule.given(*form) for form in forms]
        if len(images) != program.arity:
            raise TypeError(f"The compiled module takes {program.arity} tensors; got {len(images)}.")
        for number, (step, kernel) in enumerate(zip(program.steps, self.kernels, strict=True)):
            x, residual = images[step.source], None if step.residual is None else images[step.residual]
            made = step.outputs, kernel.window.made(x.grid.shape)
            if x.channels != step.inputs or (residual and (residual.channels, residual.grid.shape) != made):
                raise UnsupportedInput
            needed = {step.source, *(n for s in program.steps[number + 1 :] for n in (s.source, s.residual))}
            schedule.spent = {residual.buffer} if residual and step.residual not in needed else set()
            images.append(kernel.add(schedule, x, residual))
        schedule.finish(self._laid_out(schedule, images[-1]))
        return schedule

    def _laid_out(self, schedule: JobSchedule, y: Image) -> Image:
        return schedule.channels_last(y) if self.program.ends_channels_last else schedule.planar(y)


def _as_image(x: Tensor, first: Tensor, spatial: bool) -> tuple[Tensor, tuple[Shape, Shape, int]]:
    """A tensor, with its shape and strides as a batch of images, and how many floats may be read there."""
    if x.dtype != torch.float32 or not x.is_cpu or x.layout != torch.strided or x.is_nested or not x.numel():
        raise UnsupportedInput
    suits = x.ndim in (3, 4) if spatial else x.ndim > 0 and x.shape[:-1] == first.shape[:-1]
    if x.ndim != first.ndim or not suits:
        raise UnsupportedInput
    x = (x if x.ndim == 4 else x[None]) if spatial else x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
    if 1 not in x.stride()[1::2]:
        x = x.contiguous()
    shape, strides = tuple(x.shape), x.stride()
    last, left = sum(map(mul, shape, strides)) - sum(strides), x.untyped_storage().nbytes() // 4
    return x, (shape, strides, min(last + _SLACK, left - int(x.storage_offset())))
