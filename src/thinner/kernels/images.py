"""Where the values of a batch of images lie, and which of them a window reads."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from thinner.nn.sparse import Step

Shape: TypeAlias = tuple[int, ...]

_BORDERS = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class UnsupportedInput(Exception):
    """Raised for inputs that the kernels do not take, which torch then runs."""


@dataclass(eq=False)
class Buffer:
    """A stretch of floats: part of the arena, or the tensor in another slot."""

    size: int
    slot: int = 0
    offset: int = 0


class Grid(NamedTuple):
    """The places of one channel, as (batch, height, width), and their strides in floats."""

    shape: Shape
    strides: Shape

    @classmethod
    def flat(cls, shape: Shape, step: int = 1) -> "Grid":
        """Return the grid whose places follow each other."""
        return cls(shape, (shape[1] * shape[2] * step, shape[2] * step, step))

    @property
    def step(self) -> int | None:
        """The stride from each place to the next, if there is just one."""
        axes = zip(self.shape, self.strides, Grid.flat(self.shape).strides, strict=True)
        steps = {stride / flat for length, stride, flat in axes if length > 1}
        step = min(steps, default=1.0)
        return None if len(steps) > 1 or step % 1 else int(step)

    def offsets(self) -> np.ndarray:
        """Return the offset of each place."""
        batch, rows, columns = (np.arange(n, dtype=np.int32) * s for n, s in zip(*self, strict=True))
        return batch[:, None, None] + rows[:, None] + columns


@dataclass(frozen=True)
class Image:
    """Channels that lie `pitch` floats apart, each on the same grid. Rows of features are one wide image.

    In the kernels' own layout, each channel is a plane: all its places in a row, filled up to whole vectors.
    """

    buffer: Buffer
    channels: int
    pitch: int
    grid: Grid

    @cached_property
    def places(self) -> int:
        """The number of values in a channel."""
        return prod(self.grid.shape)

    @property
    def is_channels_last(self) -> bool:
        """Whether it is a matrix with a row for each place."""
        return self.pitch == 1 and (self.places == 1 or (self.grid.step or 0) >= self.channels)

    def is_planar(self, lanes: int) -> bool:
        """Return whether the image is in the kernels' layout."""
        length = self.places + -self.places % lanes
        fits = length <= self.pitch and (self.channels - 1) * self.pitch + length <= self.buffer.size
        return self.grid.step == 1 and self.pitch % lanes == 0 and fits


class Reading(NamedTuple):
    """A gather: `sources(*arguments)` lists each plane's offsets, most of them `step` after the last."""

    sources: Callable[..., np.ndarray]
    arguments: tuple[Hashable, ...]
    step: float = 1


class StepWindow(NamedTuple):
    """The geometry of a step."""

    kernel: Shape
    stride: Shape
    dilation: Shape
    padding: tuple[Shape, ...]
    border: str

    @classmethod
    def of(cls, step: Step) -> "StepWindow":
        return cls(step.kernel, step.stride, step.dilation, step.padding, step.border)

    @property
    def is_pointwise(self) -> bool:
        """Whether each place is read once, for the same place."""
        return self[:2] == ((1, 1), (1, 1)) and not any(map(any, self.padding))

    def made(self, shape: Shape) -> Shape:
        """Return the places of the output for an input of these places."""
        axes = zip(shape[1:], self.padding, self.kernel, self.stride, self.dilation, strict=True)
        sides = [(n + sum(margins) - gap * (k - 1) - 1) // step + 1 for n, margins, k, step, gap in axes]
        room = {"reflect": -1, "circular": 0}.get(self.border, np.inf)
        if min(sides) < 1 or any(max(m) > n + room for n, m in zip(shape[1:], self.padding, strict=True)):
            raise UnsupportedInput
        return shape[0], *sides

    def padded(self, grid: Grid) -> np.ndarray:
        """Return the offsets of an image with its border. A zero of the border has -1."""
        margins = (0, 0), *self.padding
        if self.border == "constant":
            return np.pad(grid.offsets(), margins, constant_values=-1)
        return np.pad(grid.offsets(), margins, _BORDERS[self.border])  # type: ignore[call-overload]

    def taps(self) -> list[tuple[int, int]]:
        """Return how far down and right each weight of a kernel reads."""
        return [(y * self.dilation[0], x * self.dilation[1]) for y, x in np.ndindex(*self.kernel)]


POINTWISE = StepWindow((1, 1), (1, 1), (1, 1), ((0, 0), (0, 0)), "constant")


def windows(grid: Grid, window: StepWindow) -> np.ndarray:
    """Return, for each tap, the offset that it reads for each output."""
    padded, (_, height, width), (down, right) = window.padded(grid), window.made(grid.shape), window.stride
    return np.stack([padded[:, y::down, x::right][:, :height, :width].ravel() for y, x in window.taps()])
