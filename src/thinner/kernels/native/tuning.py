"""Choosing each step's kernel by timing the candidates on this processor."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from thinner.core.timing import quickest
from thinner.kernels import KERNELS
from thinner.kernels.codegen import driver
from thinner.kernels.codegen.schedule import JobSchedule, pitch_for
from thinner.kernels.codegen.target import current
from thinner.kernels.convolutions import are_dense
from thinner.kernels.images import Grid, Shape, StepWindow
from thinner.kernels.layer import SparseLayer
from thinner.kernels.native.ops import Engine
from thinner.nn.sparse import Choice, KernelName, Program, Step

CPU = torch.device("cpu")
_IN_TORCH: tuple[KernelName, ...] = ("dense", "dense-onednn")


class StepTiming(NamedTuple):
    """A step's fastest kernel of ours and of torch's, each with its seconds in its own layout."""

    ours: Choice
    seconds: float
    dense: Choice | None
    dense_seconds: float


@dataclass
class Tuner:
    """Times kernels, once for layers that differ only in which weights are zero. `kernel` forces one."""

    kernel: KernelName | None = None
    run: int = 1
    threshold: float = Choice().threshold
    _timings: dict[Any, StepTiming] = field(default_factory=dict)
    _changes: dict[Shape, float] = field(default_factory=dict)

    def time(self, layer: SparseLayer, shape: Shape) -> StepTiming:
        """Time a layer's candidate kernels on a batch of images of this shape."""
        if (key := (likeness(layer), shape)) not in self._timings:
            ours = list(self._candidates(layer))
            dense = [Choice(kernel=name) for name in _IN_TORCH if KERNELS[name].takes(layer.step)]
            works = [alone(layer, choice, shape) for choice in ours + dense]
            seconds = dict(zip(ours + dense, quickest(works, CPU, rounds=6), strict=True))
            best, rival = (min(choices, key=seconds.__getitem__, default=None) for choices in (ours, dense))
            assert best
            self._timings[key] = StepTiming(best, seconds[best], rival, seconds[rival] if rival else np.inf)
        return self._timings[key]

    def choose(
        self, program: Program, layers: Sequence[SparseLayer], shapes: Sequence[Shape]
    ) -> list[Choice]:
        """Return the fastest kernels for a program, counting each change between our layout and torch's."""
        timings = [self.time(layer, shape) for layer, shape in zip(layers, shapes, strict=True)]
        if self.kernel:
            return [timing.ours for timing in timings]
        changes = [self._change(shape) for shape in _operand_shapes(program, shapes)]
        total = partial(_total, program, timings, changes)
        starts = [False] * len(layers), [timing.dense is not None for timing in timings]
        in_torch = min((_descend(total, start) for start in starts), key=total)
        return [t.dense if dense and t.dense else t.ours for t, dense in zip(timings, in_torch, strict=True)]

    def _change(self, shape: Shape) -> float:
        """The seconds to change an image's layout."""
        if shape not in self._changes:
            x, schedule = _image(shape, last=True), JobSchedule(current(), driver.threads())
            schedule.finish(schedule.planar(schedule.given(shape, x.stride(), x.numel())))
            self._changes[shape] = quickest([partial(schedule, [x])], CPU)[0]
        return self._changes[shape]

    def _candidates(self, layer: SparseLayer) -> Iterator[Choice]:
        step = layer.step
        choice: Any = partial(Choice, threshold=self.threshold)
        if self.kernel:
            kernel = self.kernel if KERNELS[self.kernel].takes(step) else "sparse-conv"
            yield choice(kernel=kernel, run=self.run if step.groups == 1 else 1)
            return
        runs = [1] if step.groups > 1 or not step.nonzeros else _promising_runs(layer)
        for name, run in product(("sparse-conv", "sparse-panel"), runs):
            yield choice(kernel=name, run=run)
        if KERNELS["winograd"].takes(step):
            weight = layer.weight()
            heavy = int((weight * are_dense(weight, self.threshold)).count_nonzero())
            if layer.density > 0.35:
                yield choice(kernel="winograd", run=4)
            if heavy > step.nonzeros / 2 and layer.density < 0.7:
                yield choice(kernel="dsc")


def likeness(layer: SparseLayer) -> Any:
    """Return a key that is equal for layers of the same speed."""
    step = layer.step
    density = round(20 * np.log(layer.density + 1e-3))
    blank = layer.changed(layer="", choice=None, source=0, residual=step.residual is None, nonzeros=density)
    return blank.step, tuple(_promising_runs(layer)), layer.scales is None


def _promising_runs(layer: SparseLayer) -> list[int]:
    """Runs of four do about twice the multiplications a second, on the zeros within them too."""
    step = layer.step
    kept = np.unpackbits(layer.mask.numpy(), count=step.size).reshape(step.outputs, -1)
    runs = np.pad(kept, ((0, -len(kept) % 4), (0, 0))).reshape(-1, 4, kept.shape[1])
    filled = 4 * int(runs.any(1).sum())
    promising = {1: filled > 1.2 * step.nonzeros, 4: filled < 2.2 * step.nonzeros}
    return [run for run in promising if promising[run]]


def alone(layer: SparseLayer, choice: Choice, shape: Shape) -> Callable[[], Any]:
    """Return a function that runs one step alone, on operands in its own layout."""
    last, adds = choice.kernel in _IN_TORCH, layer.step.residual is not None
    layer = layer.changed(choice=choice, source=0, residual=1 if adds else None)
    inputs = [_image(each, last) for each in (shape, _made(layer.step, shape))[: 1 + adds]]
    program = Program(
        arity=1 + adds, spatial=True, steps=(layer.step,), layout="channels_last" if last else "kept"
    )
    return partial(Engine(program, [layer]), inputs)


def _image(shape: Shape, last: bool) -> Tensor:
    batch, channels, height, width = shape
    pitch = pitch_for(batch * height * width)
    places = Grid.flat((batch, height, width), channels if last else 1).strides
    strides = places[0], 1 if last else pitch, *places[1:]
    return torch.ones(channels * pitch, dtype=torch.float32).as_strided(shape, strides)


def _made(step: Step, shape: Shape) -> Shape:
    batch, *sides = StepWindow.of(step).made((shape[0], *shape[2:]))
    return batch, step.outputs, *sides


def _operand_shapes(program: Program, shapes: Sequence[Shape]) -> list[Shape]:
    """Return every operand's shape, given the sources'. An input that is only added is like the result."""
    made = list(map(_made, program.steps, shapes))
    read = {step.source: shape for step, shape in zip(program.steps, shapes, strict=True)}
    return [read.get(number, made[-1]) for number in range(program.arity)] + made


def _total(
    program: Program, timings: list[StepTiming], changes: list[float], in_torch: Sequence[bool]
) -> float:
    """A program's seconds if torch runs some steps. An operand changes its layout at most once."""
    last = [not program.spatial] * program.arity + list(in_torch)
    seconds, reads = 0.0, {(len(last) - 1, program.ends_channels_last)}
    for step, timing, dense in zip(program.steps, timings, in_torch, strict=True):
        seconds += timing.dense_seconds if dense else timing.seconds
        reads |= {(number, dense) for number in (step.source, step.residual) if number is not None}
    return seconds + sum(changes[number] for number, dense in reads if last[number] != dense)


def _descend(cost: Callable[[Sequence[bool]], float], flags: list[bool]) -> list[bool]:
    """Flip one flag at a time, for as long as that lowers the cost."""
    flipped = [[flag != (n == at) for n, flag in enumerate(flags)] for at in range(len(flags))]
    best = min(flipped, key=cost)
    return _descend(cost, best) if cost(best) < cost(flags) else flags
