"""Our own kernels: direct sparse convolution, Winograd's, and a mixture of the two."""

from dataclasses import replace
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from thinner.kernels.images import Grid, Image, Reading, Shape, StepWindow, windows
from thinner.kernels.kernel import StepKernel
from thinner.kernels.layer import Matrix, SparseLayer
from thinner.nn.sparse import Step
from thinner.registry import register

if TYPE_CHECKING:
    from thinner.kernels.codegen.schedule import JobSchedule

B = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]], np.float32)
G = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]], np.float32) / 2
A = np.array([[1, 1, 1, 0], [0, 1, -1, -1]], np.float32)
_PAPER = "DSC: Dense-Sparse Convolution for Vectorized Inference of CNNs, Frickenstein 2019"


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
        if self.window.is_pointwise:
            self.matrix = Matrix.of(layer, 1)
            return
        bare = layer if layer.step.residual is None else layer.changed(activation="identity")
        self.matrix = Matrix.of(bare, 2 * len(_phases(self.window)))
        self.sum = Panel(layer.ending())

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
        for axis, size in enumerate(shape[1:]):
            step, before = window.stride[axis], window.padding[axis][0]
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


@register("winograd", "kernel", paper="Fast Algorithms for Convolutional Neural Networks, Lavin 2016")
class Winograd(StepKernel):
    """F(2x2, 3x3): 16 multiplications for a tile of four outputs, where the direct way takes 36.

    Y = A ((G k G^T) * (B d B^T)) A^T for each 4x4 tile d, where * is elementwise and summed over channels.
    That sum is 16 matrix products, which skip the kernels that are all zero. It takes 3x3 kernels without
    stride, dilation or groups.
    """

    def __init__(self, layer: SparseLayer) -> None:
        super().__init__(layer)
        step, zeros = layer.step, partial(np.zeros, dtype=np.float32)
        inputs, outputs = step.inputs, step.outputs
        self.spread = Matrix(partial(_spreading, inputs), zeros(16 * inputs), inputs, 16, 16, chunk=2**15)
        products = partial(_products, layer)
        self.products = Matrix(products, zeros(16 * outputs), 16 * inputs, run=step.choice.run)
        self.collect = Matrix(partial(_collecting, outputs), zeros(4 * outputs), 16 * outputs)
        self.ending = Matrix.of(layer.ending(layer.bias), 1)

    @staticmethod
    def takes(step: Step) -> bool:
        plain = step.groups == 1 and not step.pools and step.border == "constant"
        return plain and (step.kernel, step.stride, step.dilation) == ((3, 3), (1, 1), (1, 1))

    def add(self, schedule: "JobSchedule", x: Image, residual: Image | None) -> Image:
        x, made = schedule.readable(x), self.window.made(x.grid.shape)
        padding = tuple(
            (before, after + n % 2) for (before, after), n in zip(self.window.padding, made[1:], strict=True)
        )
        window = self.window._replace(kernel=(4, 4), stride=(2, 2), padding=padding)
        tiles = window.made(x.grid.shape)
        y = schedule.product(self.spread, x, tiles, Reading(windows, (x.grid, window), 2))
        y = schedule.product(self.products, y, tiles, [0])
        y = schedule.product(self.collect, y, tiles, [0])
        corners = replace(y, channels=y.channels // 4, pitch=4 * y.pitch)
        reading = Reading(_interleaved, (y.grid, y.pitch, made), 0.5)
        return schedule.product(self.ending, corners, made, reading, residual)


def _spreading(channels: int) -> Any:
    """From each channel's 16 taps to B d B^T, with the channels of each of its 16 entries together."""
    eye = sparse.identity(channels, np.float32, "csr")
    return sparse.vstack([sparse.kron(eye, row[None], "csr") for row in np.kron(B, B)], "csr")


def _products(layer: SparseLayer) -> Any:
    transformed = layer.weight().flatten(2).numpy() @ np.kron(G, G).T
    return sparse.block_diag([sparse.csr_array(transformed[..., entry]) for entry in range(16)], "csr")


def _collecting(channels: int) -> Any:
    """From the 16 products to each channel's four corners."""
    eye = sparse.identity(channels, np.float32, "csr")
    return sparse.hstack([sparse.kron(eye, column[:, None], "csr") for column in np.kron(A, A).T], "csr")


def _interleaved(tiles: Grid, pitch: int, made: Shape) -> np.ndarray:
    """Where each output is, among the planes of the four corners."""
    rows, columns = np.ogrid[: made[1], : made[2]]
    return (tiles.offsets()[:, rows // 2, columns // 2] + (rows % 2 * 2 + columns % 2) * pitch).reshape(1, -1)


@register("dsc", "kernel", paper=_PAPER)
class DenseSparse(StepKernel):
    """A layer's 3x3 kernels are split by their density: `sparse-conv` takes the sparse, `winograd` the rest.

    Winograd spends four multiplications an output on any kernel, so the threshold is 4/9 by default.
    As options, weights are pruned in aligned runs, and stored in 8 bits.

    This follows an outline of the paper, not its text. Vectors here run along an image, so a run is of
    neighbouring output channels, which share each load. Only weights are in 8 bits; sums are in float32.
    """

    takes = staticmethod(Winograd.takes)

    def __init__(self, layer: SparseLayer) -> None:
        super().__init__(layer)
        step, weight = layer.step, layer.weight()
        heavy = are_dense(weight, step.choice.threshold)
        self.dense: StepKernel | None = None
        if not heavy.any():
            self.rest: StepKernel = SparseConv(layer)
        elif not (weight * ~heavy).any():
            self.rest = Winograd(layer)
        else:
            self.dense = Winograd(SparseLayer.of(step, weight * heavy).changed(activation="identity"))
            self.rest = SparseConv(SparseLayer.of(step, weight * ~heavy, layer.bias).changed(residual=0))

    def add(self, schedule: "JobSchedule", x: Image, residual: Image | None) -> Image:
        if self.dense:
            residual = self.dense.add(schedule, x, residual)
            schedule.spent.add(residual.buffer)
        return self.rest.add(schedule, x, residual)


def are_dense(weight: Tensor, threshold: float) -> Tensor:
    """Return, for each kernel of a weight, whether more than this share of it is not zero."""
    return (weight != 0).sum((2, 3), keepdim=True) > threshold * weight[0, 0].numel() + 1e-6


def altered(layer: SparseLayer, run: int, bits: int) -> SparseLayer:
    """Prune a layer in runs and round its weights, as far as the options ask."""
    weight = in_runs(layer.weight(), run) if run > 1 and layer.step.groups == 1 else layer.weight()
    weight, scales = in_8_bits(weight) if bits == 8 else (weight, None)
    return SparseLayer.of(layer.step, weight, layer.bias, scales)


def in_runs(weight: Tensor, run: int) -> Tensor:
    """Keep the aligned runs of output channels with the largest norms, as many as the non-zeros fill."""
    matrix = F.pad(weight.flatten(1), (0, 0, 0, -len(weight) % run))
    norms = matrix.unflatten(0, (-1, run)).square().sum(1)
    count = -(-int(weight.count_nonzero()) * norms.numel() // weight.numel())
    kept = torch.zeros(norms.numel(), dtype=torch.bool)
    kept[norms.flatten().argsort(descending=True, stable=True)[:count]] = True
    return weight * kept.view_as(norms).repeat_interleave(run, 0)[: len(weight)].view(weight.shape)


def in_8_bits(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return a weight as whole numbers up to 127 in size, and each output channel's scale."""
    scales = (weight.flatten(1).abs().amax(1) / 127).clamp(min=torch.finfo(weight.dtype).tiny)
    return (weight / scales[:, None, None, None]).round().to(torch.int8), scales
