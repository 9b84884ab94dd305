"""The edits that give a model fewer positions to work on: a lower resolution, or merged tokens."""

from itertools import product
from math import prod
from typing import Annotated, Literal, Self, TypeAlias

import torch
import torch.nn.functional as F
from pydantic import AfterValidator, Field, NonNegativeInt, model_validator
from torch import nn

from thinner.core.errors import ThinnerError
from thinner.core.forward import Refusal
from thinner.graph.edits.base import Length, Reach, Strict, tensor_at
from thinner.nn.merging import Quota
from thinner.nn.resample import Coordinates, Map, Resizing, Restoring, Side, resampled
from thinner.nn.tokens import MergingBlock, unnest

_MOST_GROWTH, _MOST_OFFSET = 64, 2**12
"""Limits on how much longer than the input's side a restored map's may be, as a factor and as a term."""
_ON_THE_GRID = ("forward_intermediates", "get_intermediate_layers")
"""The customary names of methods that lay tokens out on a grid, whose sides they take from the input."""


def _shrinks(side: Side) -> Side:
    if not (0 < side.new <= side.crop <= side.old and min(side.step, side.least) > 0):
        raise ValueError("a side does not shrink")
    return side


Sides: TypeAlias = Annotated[
    list[Annotated[Side, AfterValidator(_shrinks)]], Field(min_length=1, max_length=3)
]


class Resize(Strict):
    """Have a module, or the model itself, resize its input."""

    edit: Literal["resize"] = "resize"
    module: str
    sides: Sides

    def apply(self, model: nn.Module) -> None:
        Resizing(model.get_submodule(self.module), self.sides).install()


class Restore(Strict):
    """Have the model bring some outputs back to the size and the coordinates of its input."""

    edit: Literal["restore"] = "restore"
    module: str = ""
    sides: Sides
    maps: list[Map] = Field(default=[], max_length=1024)
    coordinates: list[Coordinates] = Field(default=[], max_length=1024)

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        for over, offset, times, plus in (stride for each in self.maps for stride in each.strides):
            if not (
                0 <= offset < over and 0 < times <= _MOST_GROWTH * over and max(times, plus) <= _MOST_OFFSET
            ):
                raise ValueError("a map would be far larger than the input")
        return self

    def apply(self, model: nn.Module) -> None:
        Restoring(model.get_submodule(self.module), self.sides, [*self.maps, *self.coordinates]).install()


class ResizeTable(Strict):
    """Interpolate a table of positions from one grid to a smaller one.

    The grid lies on the axes from `axis` on or, if the table is `flat`, on that one after `prefix` entries.
    """

    edit: Literal["positions"] = "positions"
    weight: str
    axis: NonNegativeInt
    flat: bool
    prefix: Reach = 0
    old: list[Length] = Field(min_length=1, max_length=3)
    new: list[Length] = Field(min_length=1, max_length=3)

    def apply(self, model: nn.Module) -> None:
        table, shape = (
            tensor_at(model, self.weight),
            [self.prefix + prod(self.old)] if self.flat else self.old,
        )
        axes, last = tuple(range(self.axis, self.axis + len(shape))), tuple(range(-len(shape), 0))
        if [*table.shape[self.axis :]][: len(shape)] != shape or prod(self.new) > prod(self.old):
            raise ThinnerError(f"{self.weight} is no table of {self.old} positions")
        rows = table.detach().float().movedim(axes, last)
        if self.flat:
            grid = self._resized(rows[..., self.prefix :].unflatten(-1, self.old))
            rows = torch.cat([rows[..., : self.prefix], grid.flatten(-len(self.new))], -1)
        else:
            rows = self._resized(rows)
        new = rows.movedim(last, axes).to(table.dtype).contiguous()
        owner, _, name = self.weight.rpartition(".")
        is_learned = isinstance(table, nn.Parameter)
        setattr(
            model.get_submodule(owner), name, nn.Parameter(new, table.requires_grad) if is_learned else new
        )
        for module, method in product(model.modules(), _ON_THE_GRID):
            if hasattr(type(module), method):
                message = (
                    f"{method} assumes {self.old} positions, and the model now has {self.new}. Compress a "
                    'module whose forward calls it, or leave "resolution" out of using=.'
                )
                Refusal(module, method, message).install()

    def _resized(self, grid: torch.Tensor) -> torch.Tensor:
        if len(self.new) != 2:
            return resampled(grid, self.new)
        planes = F.interpolate(grid.reshape(-1, 1, *self.old), self.new, mode="bicubic")
        return planes.view(*grid.shape[:-2], *self.new)


class MergeTokens(Strict):
    """Have a block go on with the merged tokens of the one before, and merge after each of its attentions."""

    edit: Literal["tokens"] = "tokens"
    module: str
    quotas: list[Quota] = Field(min_length=1, max_length=1024)

    @model_validator(mode="after")
    def _in_range(self) -> Self:
        if not all(min(q.first, q.last) >= 0 and q.first + q.last < q.keep <= q.length for q in self.quotas):
            raise ValueError("a quota leaves no token, or more than there are")
        return self

    def apply(self, model: nn.Module) -> None:
        block = model.get_submodule(self.module)
        MergingBlock(block, self.quotas).install()
        unnest(model, [block])


Positions = Resize | Restore | ResizeTable | MergeTokens
