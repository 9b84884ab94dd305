"""Winograd's convolution, as three sparse products."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from thinner.kernels.images import Grid, Image, Reading, Shape, windows
from thinner.kernels.kernel import StepKernel
from thinner.kernels.layer import SparseLayer
from thinner.kernels.matrix import Matrix
from thinner.nn.sparse import Step
from thinner.registry import register

if TYPE_CHECKING:
    from thinner.kernels.codegen.schedule import JobSchedule

B = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]], np.float32)
G = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]], np.float32) / 2
A = np.array([[1, 1, 1, 0], [0, 1, -1, -1]], np.float32)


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
        self.products = Matrix(
            partial(_products, layer), zeros(16 * outputs), 16 * inputs, run=step.choice.run
        )
        self.collect = Matrix(partial(_collecting, outputs), zeros(4 * outputs), 16 * outputs)
        self.ending = Matrix.of(
            SparseLayer.identity(outputs, layer.bias, activation=step.activation, slope=step.slope), 1
        )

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
        return schedule.product(
            self.ending, corners, made, Reading(_interleaved, (y.grid, y.pitch, made), 0.5), residual
        )


def _spreading(channels: int) -> Any:
    """From each channel's 16 taps to B d B^T, with the channels of each of its 16 entries together."""
    return sparse.vstack([sparse.kron(_eye(channels), row[None], "csr") for row in np.kron(B, B)], "csr")


def _products(layer: SparseLayer) -> Any:
    transformed = layer.weight().flatten(2).numpy() @ np.kron(G, G).T
    return sparse.block_diag([sparse.csr_array(transformed[..., entry]) for entry in range(16)], "csr")


def _collecting(channels: int) -> Any:
    """From the 16 products to each channel's four corners."""
    return sparse.hstack(
        [sparse.kron(_eye(channels), column[:, None], "csr") for column in np.kron(A, A).T], "csr"
    )


def _eye(size: int) -> Any:
    return sparse.identity(size, np.float32, "csr")


def _interleaved(tiles: Grid, pitch: int, made: Shape) -> np.ndarray:
    """Where each output is, among the planes of the four corners."""
    rows, columns = np.ogrid[: made[1], : made[2]]
    return (tiles.offsets()[:, rows // 2, columns // 2] + (rows % 2 * 2 + columns % 2) * pitch).reshape(1, -1)
