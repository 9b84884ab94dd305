"""How a model's outputs follow the size of its input: which are maps, and which are in pixels."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from math import lcm, prod

import torch
from torch import Tensor

from thinner.backends.export.capture import resampled
from thinner.core.batches import Batch
from thinner.graph import Graph, Op
from thinner.graph.layers import Window
from thinner.nn.resample import Map, Stride, sides_of
from thinner.transforms.positions.base import LeftAlone, shapes_on

STRIDE = 32
"""The most that networks commonly stride in all."""
_MOST_PREFIX = 8
"""So many class and register tokens may come before the points of a grid."""
_CLEARLY = 0.25
"""A column is in pixels if scaling it leaves under this share of its squared error."""
Shapes = Mapping[str, tuple[int, ...]]


class Geometry:
    """The sides of a model's input and of its maps. The original is run at other sizes to relate them."""

    def __init__(self, graph: Graph, convs: Mapping[Op, Window]) -> None:
        self.model, self.example = graph.model, graph.batches[0]
        stem = next(iter(convs.values()), Window())
        self.count, self._period = len(stem.kernel), lcm(2 * STRIDE, *stem.stride)
        self.sides = tuple(sides_of((self.example.args, self.example.kwargs), self.count))
        grids = (op.outputs[0].shape[2:] for op, window in convs.items() if len(window.kernel) == self.count)
        self.grids = [grid for grid in dict.fromkeys(grids) if prod(grid) > 1]
        self._shapes_at = cache(self._run_at)

    def flattened(self, length: int) -> tuple[int, ...] | None:
        """Return the grid whose points, with a few entries before them, make a length."""
        return next((grid for grid in self.grids if 0 <= length - prod(grid) <= _MOST_PREFIX), None)

    def unusual_inputs(self) -> list[Batch]:
        """Return the example with odd sides, and with one side longer by whole strides."""
        odd = [side + 5 + 8 * axis for axis, side in enumerate(self.sides)]
        return [self._at(odd), self._at([*self.sides[:-1], self.sides[-1] + self._period])] if odd else []

    def maps(self, got: Shapes, sides: tuple[int, ...], shrinks: Sequence[bool]) -> Iterator[Map]:
        """Yield the outputs whose shapes became `got` when a tensor of these sides was resized."""
        for name, want in (self._shapes_at(self.sides) or {}).items():
            if got.get(name) != want:
                is_like = len(got.get(name, ())) == len(want) and sides == self.sides
                if not (found := is_like and self._map(name, want, got[name], shrinks)):
                    raise LeftAlone(f"the output {name!r} follows the input's size, and is no map of it")
                yield found

    def _map(
        self, name: str, want: tuple[int, ...], got: tuple[int, ...], shrinks: Sequence[bool]
    ) -> Map | None:
        changed = [axis for axis, (a, b) in enumerate(zip(want, got, strict=True)) if a != b]
        start = changed[0] - shrinks.index(True)
        axes, prefix = tuple(range(start, start + self.count)), 0
        grid = self.flattened(want[changed[0]]) if len(changed) == 1 and self.count > 1 else None
        if grid:
            axes, prefix = (changed[0],), want[changed[0]] - prod(grid)
        elif start > 0 and axes[-1] < len(want) and set(changed) <= set(axes):
            grid = want[start : start + self.count]
        else:
            return None

        def side_at(side: int, length: int) -> int | None:
            if not (shapes := self._shapes_at((*self.sides[:side], length, *self.sides[side + 1 :]))):
                return None
            if len(axes) == self.count:
                return shapes[name][axes[side]]
            return (shapes[name][axes[0]] - prefix) * grid[side] // prod(grid)

        strides = (self._stride(partial(side_at, i), self.sides[i], side) for i, side in enumerate(grid))
        return Map(name, tuple(axis - len(want) for axis in axes), tuple(strides), prefix)

    def _stride(self, side_at: Callable[[int], int | None], length: int, side: int) -> Stride:
        """Find the rule by which an input's length gives a map's side, from where that side grows."""
        if (far := side_at(length + self._period)) is None or far <= side:
            over = max(1, round(length / side))
            return Stride(over, plus=side - length // over)
        more = 1 + bisect_left(range(1, self._period), True, key=lambda n: (side_at(length + n) or 0) > side)
        times = (side_at(length + more) or far) - side
        over = max(1, self._period * times // (far - side))
        offset = -(length + more) % over
        return Stride(over, offset, times, side - (length + offset) // over * times)

    def _at(self, sides: Sequence[int]) -> Batch:
        def resized(x: Tensor) -> Tensor:
            is_image = x.ndim > self.count and x.shape[-self.count :] == self.sides
            return resampled(x, [*x.shape[: -self.count], *sides]) if is_image else x

        return self.example.map(resized)

    def _run_at(self, sides: tuple[int, ...]) -> Shapes | None:
        try:
            return shapes_on(self.model, self._at(sides))
        except Exception:  # the model does not take this size
            return None


def powers_of(ratio: float, got: Tensor, want: Tensor) -> tuple[int, ...]:
    """Return, for each column, the power of a side with which it grows: 1 for pixels, -1 for a density.

    The rows of `got` were made from inputs whose side was shorter by that ratio.

    >>> powers_of(2.0, torch.tensor([[5.0, 0.3]]), torch.tensor([[10.0, 0.3]]))
    (1, 0)
    """
    errors = torch.stack([(got * ratio**power - want).square().sum(0) for power in (-1, 0, 1)])
    least, best = errors.min(0)
    return tuple(torch.where(least < _CLEARLY * errors[1], best - 1, 0).tolist())
