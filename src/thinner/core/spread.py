"""How far each column of an output varies, which is what an error in it is measured against.

An output's size says little: a temperature near 290 may vary by 2, beside a rate that varies by 0.01.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_FEWEST_ROWS = 4
"""Fewer rows show only one spread for all the columns, and a single row has only its size."""
_ROUNDING = 1e-12
"""A column whose variance is under this share of its squared size is constant."""
_MANY_COLUMNS, _FAINTEST = 32, 0.1
"""Among so many columns, this share of the faintest may be dead, and counts as if it varied like the next."""


@dataclass(frozen=True)
class Spread:
    """Weights for the squared errors of an output's columns, which lie along `axis`.

    They are scaled so that answering with each column's mean has a weighted mean squared error of 1. The
    error is then 1 - R², averaged over the columns.
    """

    axis: int
    by_column: Tensor
    pooled: float
    """The one weight for a tensor of another width, where the columns were positions after all."""

    @classmethod
    def of(cls, tensors: list[Tensor]) -> Self:
        """Measure it on an output's values in several batches."""
        tensors = [t.detach().float().cpu() for t in tensors if t.numel()] or [torch.ones(1)]
        axes = (-1, 1) if all(t.ndim > 2 for t in tensors) else (-1,)
        centred = _without_fixed_pattern(tensors)
        tables = {axis: _rows(centred, axis) for axis in axes}
        axis = min(tables, key=lambda axis: _description_length(tables[axis]))
        variance, scale = _scales(_rows(tensors, axis), tables[axis].var(0, correction=0).double())
        weights = 1 / scale / (variance / scale).mean()
        return cls(axis, weights.clamp(max=1e30).float(), min(1 / float(variance.mean()), 1e30))

    def fits(self, tensor: Tensor) -> bool:
        """Whether a tensor has the columns that were measured."""
        return tensor.ndim > 1 and tensor.shape[self.axis] == len(self.by_column)

    def weights(self, like: Tensor) -> Tensor:
        """The weights in a shape that broadcasts against a tensor of this output."""
        if not self.fits(like):
            return like.new_tensor(self.pooled)
        trailing = like.ndim - 1 - self.axis % like.ndim
        return self.by_column.to(like).reshape(-1, *[1] * trailing)


def _without_fixed_pattern(tensors: list[Tensor]) -> list[Tensor]:
    """Take off what all samples share at each position, such as a grid of coordinates or a mean pose."""
    alike = len({t.shape[1:] for t in tensors}) == 1 and tensors[0].ndim > 2
    if not alike or (count := sum(map(len, tensors))) < _FEWEST_ROWS:
        return tensors
    mean = torch.cat(tensors).mean(0)
    return [(t - mean) * math.sqrt(count / (count - 1)) for t in tensors]


def _rows(tensors: list[Tensor], axis: int) -> Tensor:
    """All the values as one table. It has a single column unless the axis has one length throughout."""
    if any(t.ndim < 2 or t.shape[axis] != tensors[0].shape[axis] for t in tensors):
        return torch.cat([t.reshape(-1, 1) for t in tensors])
    return torch.cat([t.movedim(axis, -1).flatten(0, -2) for t in tensors])


def _description_length(rows: Tensor) -> float:
    """The Bayesian information criterion, for each value, of giving each column a mean and a variance."""
    if len(rows) < _FEWEST_ROWS:
        return math.inf
    variance = rows.var(0).double()
    fit = float((variance + _ROUNDING * variance.max() + 1e-60).log().mean())
    return fit + 2 * math.log(rows.numel()) / len(rows)


def _scales(rows: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's variance, and the squared scale on which it counts. The two differ for faint columns."""
    size = variance + rows.mean(0).double().square()
    constant = variance <= _ROUNDING * size
    if len(rows) < _FEWEST_ROWS or constant.all():
        whole = torch.full_like(size, float((size if constant.all() else variance).mean()) or 1.0)
        return whole, whole
    scale = torch.where(constant, size.clamp(min=variance.mean()), variance)
    # A probability or a rectified feature may not have fired in the sample, so those share one scale.
    many, (low, high) = len(size) > _MANY_COLUMNS, rows.aminmax(dim=0)
    rare = (low >= 0) & (rows.median(0).values < 0.1 * high) & ((high <= 1) | many)
    if rare.any():
        scale[rare] = scale[rare].clamp(min=variance[rare].mean())
    return variance, scale.clamp(min=scale.quantile(_FAINTEST)) if many else scale
