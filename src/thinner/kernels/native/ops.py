"""Running a program on inputs of any shape, and the custom op `thinner::run_program` that does so."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from operator import mul
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from thinner.core.errors import ThinnerError
from thinner.core.torch_private import write_count
from thinner.graph import Flow, op_rule
from thinner.kernels import KERNELS
from thinner.kernels.codegen import driver
from thinner.kernels.codegen.schedule import JobSchedule
from thinner.kernels.codegen.target import CpuTarget, current
from thinner.kernels.convolutions import SparseConv
from thinner.kernels.images import Shape, StepWindow, UnsupportedInput
from thinner.kernels.kernel import Dense, StepKernel
from thinner.kernels.layer import SparseLayer, layers_of, run_dense
from thinner.nn.sparse import Program

_Form = tuple[Shape, Shape, int]
"""A tensor's shape and strides as a batch of images, and how many floats may be read there."""
_SHAPES = 128
"""The schedules of so many shapes are kept."""
_SLACK = 64
"""No load reaches further past a tensor. Counting more would give each slice of a data set a schedule."""
_engines = WeakTensorKeyDictionary()
"""For each module's mask, the state of its tensors and the engine that was made from them."""
_read = lru_cache(256)(Program.model_validate_json)


class Engine:
    """A program's kernels, and a schedule for each shape that it has met."""

    def __init__(self, program: Program, layers: Sequence[SparseLayer]) -> None:
        self.program, self.layers = program, layers
        self.kernels = [_kernel_for(layer) for layer in layers]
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

    def _plan(self, forms: Sequence[_Form], target: CpuTarget, threads: int) -> JobSchedule:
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
        lay_out = schedule.channels_last if program.ends_channels_last else schedule.planar
        schedule.finish(lay_out(images[-1]))
        return schedule


def _kernel_for(layer: SparseLayer) -> StepKernel:
    """Make the kernel that a step names or, if that cannot run it here, the nearest that can."""
    named = KERNELS[layer.step.choice.kernel]
    return next(kind for kind in (named, Dense, SparseConv) if kind.takes(layer.step))(layer)


def _as_image(x: Tensor, first: Tensor, spatial: bool) -> tuple[Tensor, _Form]:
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


@torch.library.custom_op("thinner::run_program", mutates_args=())
def run_program(
    inputs: Sequence[Tensor], mask: Tensor, values: Tensor, affine: Tensor, program: str, contiguous: bool
) -> Tensor:
    """Run a program, given as JSON. A tracer asks for a `contiguous` result, whose strides it can foresee."""
    tensors = mask, values, affine
    state = program, *((t.data_ptr(), t.is_inference() or write_count(t)) for t in tensors)
    known, engine = _engines.get(mask, (None, None))
    if known != state:
        if not _suits(_read(program), *tensors):
            _engines.pop(mask, None)
            return _dense(inputs, mask, values, affine, program, contiguous)
        engine = Engine(_read(program), list(layers_of(_read(program), *tensors)))
        _engines[mask] = state, engine
    if torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):
            y = engine([x.float() for x in inputs])
    else:
        y = engine(inputs)
    return (y.contiguous() if contiguous else y).detach()


@run_program.register_fake
def _dense(
    inputs: Sequence[Tensor], mask: Tensor, values: Tensor, affine: Tensor, program: str, contiguous: bool
) -> Tensor:
    steps = _read(program)
    return run_dense(steps, list(layers_of(steps, mask, values, affine)), inputs).contiguous()


def _suits(program: Program, mask: Tensor, values: Tensor, affine: Tensor) -> bool:
    """Whether the tensors are still of the kinds that the machine code reads."""
    kinds = torch.uint8, torch.int8 if program.int8 else torch.float32, torch.float32
    found = tuple(tensor.dtype for tensor in (mask, values, affine) if tensor.is_cpu)
    return len(affine) == 1 + program.int8 and found == kinds


def _refuse(context: Any, gradient: Tensor) -> None:
    raise ThinnerError(
        "A compiled model has no gradients: its sparse kernels only do inference. "
        "Train the model with zeros, and compile it again."
    )


run_program.register_autograd(_refuse)


@op_rule("thinner::run_program")
def _channel_rule(flow: Flow) -> None:
    """Nothing in a program can be cut, and only its non-zeros count."""
    flow.freeze_inputs(why="it is compiled")
    flow.emit([None] * flow.out.ndim)
    program = _read(flow["program"])
    shapes = [x.shape for x in flow["inputs"]]
    places: list[tuple[int, ...]] = [
        (prod(s[:-3]), *s[-2:]) if program.spatial else (1, 1, prod(s[:-1])) for s in shapes
    ]
    for step in program.steps:
        places.append(StepWindow.of(step).made(places[step.source]))
        flow.costs(times=step.nonzeros * prod(places[-1]) if step.layer else 0)
