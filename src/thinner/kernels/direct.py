"""Direct sparse convolution, which reads its input in place or through a panel of aligned vectors."""

from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from thinner.kernels.images import Grid, Image, Reading, Shape, StepWindow, windows
from thinner.kernels.kernel import StepKernel
from thinner.kernels.layer import SparseLayer
from thinner.kernels.matrix import Matrix
from thinner.registry import register

if TYPE_CHECKING:
    from thinner.kernels.codegen.schedule import JobSchedule


@register(
    "sparse-conv", "kernel", paper="Faster CNNs with Direct Sparse Convolutions and Guided Pruning, Park 2017"
)
class SparseConv(StepKernel):
    """Each non-zero adds its value times a shifted window of the input. Nothing is unfolded.

    Each channel is padded and laid out in one row, so a non-zero is a value and an offset, and a tile of
    outputs stays in registers across a filter's non-zeros. A linear layer is the 1x1 case.

    Beyond the paper, a stride splits each channel into its phases, so that every load is of neighbours,
    and filters are sorted by their length and taken four at a time. Outputs are also computed where the
    padding is, and dropped.
    """

    def __init__(self, layer: SparseLayer) -> None:
        super().__init__(layer)
        step = layer.step
        if self.window.is_pointwise:
            self.matrix = Matrix.of(layer, 1)
            return
        bare = layer if step.residual is None else layer.changed(activation="identity")
        self.matrix = Matrix.of(bare, 2 * len(_phases(self.window)))
        self.sum = Panel(SparseLayer.identity(step.outputs, activation=step.activation, slope=step.slope))

    def add(self, schedule: "JobSchedule", x: Image, residual: Image | None) -> Image:
        window = self.window
        if window.is_pointwise:
            return schedule.product(self.matrix, schedule.planar(x), x.grid.shape, [0], residual)
        x, frame = schedule.readable(x), _Frame.of(x.grid.shape, window)
        (down, right), phases = window.stride, _phases(window)
        planes = schedule.gather(x, Reading(_framed, (x.grid, window), right), (1, 1, frame.read))
        taps = [
            phases.index((y % down, x % right)) * planes.pitch + y // down * frame.width + x // right
            for y, x in window.taps()
        ]
        channels = replace(planes, channels=x.channels, pitch=len(phases) * planes.pitch)
        y = schedule.product(self.matrix, channels, (1, 1, frame.written), taps)
        y = replace(y, grid=Grid(window.made(x.grid.shape), (frame.height * frame.width, frame.width, 1)))
        return self.sum.add(schedule, y, residual) if residual else schedule.planar(y)


class Panel(StepKernel):
    """Copies what one tile reads of a block of channels into the first cache, once for each tap.

    A shifted window straddles two cache lines, which halves the rate of loads. Here each is shifted once,
    and then loaded whole by every non-zero that needs it. No more than that one panel is ever unfolded.
    """

    def __init__(self, layer: SparseLayer) -> None:
        super().__init__(layer)
        self.matrix = Matrix.of(layer, prod(self.window.kernel))

    def add(self, schedule: "JobSchedule", x: Image, residual: Image | None) -> Image:
        x = schedule.readable(x)
        reading = Reading(windows, (x.grid, self.window), self.window.stride[1])
        return schedule.product(self.matrix, x, self.window.made(x.grid.shape), reading, residual)


class _Frame(NamedTuple):
    """The sides of one phase of a padded image, and how many places of a batch are written and read."""

    height: int
    width: int
    written: int
    read: int

    @classmethod
    def of(cls, shape: Shape, window: StepWindow) -> "_Frame":
        """Lay out a frame in which the zeros before a row or an image also pad the one before it."""
        batch, *made = window.made(shape)
        sides, reaches = [], []
        for axis, (size, step, (before, _)) in enumerate(
            zip(shape[1:], window.stride, window.padding, strict=True)
        ):
            reaches.append((window.kernel[axis] - 1) * window.dilation[axis] // step)
            side = made[axis] + reaches[-1]
            shared = min(before // step, side + (before + size) // -step, reaches[-1])
            sides.append(side - max(0, shared) * (window.border == "constant"))
        height, width = sides
        written = ((batch - 1) * height + made[0] - 1) * width + made[1]
        return cls(height, width, written, written + -written % 16 + reaches[0] * width + reaches[1])


def _phases(window: StepWindow) -> list[tuple[int, int]]:
    return sorted({(y % window.stride[0], x % window.stride[1]) for y, x in window.taps()})


def _framed(grid: Grid, window: StepWindow) -> np.ndarray:
    frame, (down, right) = _Frame.of(grid.shape, window), window.stride
    padded = np.pad(window.padded(grid), ((0, 0), (0, down), (0, right)), constant_values=-1)
    planes = [
        padded[:, y::down, x::right][:, : frame.height, : frame.width].ravel() for y, x in _phases(window)
    ]
    return np.pad(planes, ((0, 0), (0, frame.read)), constant_values=-1)[:, : frame.read]
