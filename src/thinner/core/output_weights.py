"""Weights for the errors in an output, so that what matters decides the damage.

An error in a value counts against how far its column varies, since size says little: a temperature near 290
may vary by 2, beside a rate that varies by 0.01. A detector's background must not drown its objects.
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
_BACKGROUND = 0.02
"""The least that a prediction of background counts, beside one of an object."""
_SMALLEST = 0.1
"""A side counts as at least this share of the longest, or a few tiny boxes would decide everything."""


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
        """Measure the spread of an output from its values in several batches."""
        tensors = [t.detach().float().cpu() for t in tensors if t.numel()] or [torch.ones(1)]
        axes = (-1, 1) if all(t.ndim > 2 for t in tensors) else (-1,)
        centred = _without_fixed_pattern(tensors)
        tables = {axis: _rows(centred, axis) for axis in axes}
        axis = min(tables, key=lambda axis: _description_length(tables[axis]))
        variance, scale = _scales(_rows(tensors, axis), tables[axis].var(0, correction=0).double())
        weights = 1 / scale / (variance / scale).mean()
        return cls(axis, weights.clamp(max=1e30).float(), min(1 / float(variance.mean()), 1e30))

    def fits(self, tensor: Tensor) -> bool:
        """Return whether a tensor has the columns that were measured."""
        return tensor.ndim > 1 and tensor.shape[self.axis] == len(self.by_column)

    def weights(self, like: Tensor) -> Tensor:
        """Return the weights in a shape that broadcasts against a tensor of this output."""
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
    """Return all the values as one table, of a single column unless the axis has one length throughout."""
    if any(t.ndim < 2 or t.shape[axis] != tensors[0].shape[axis] for t in tensors):
        return torch.cat([t.reshape(-1, 1) for t in tensors])
    return torch.cat([t.movedim(axis, -1).flatten(0, -2) for t in tensors])


def _description_length(rows: Tensor) -> float:
    """Return the Bayesian information criterion, per value, of a mean and a variance for each column."""
    if len(rows) < _FEWEST_ROWS:
        return math.inf
    variance = rows.var(0).double()
    fit = float((variance + _ROUNDING * variance.max() + 1e-60).log().mean())
    return fit + 2 * math.log(rows.numel()) / len(rows)


def _scales(rows: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's variance and the squared scale on which it counts, which differ if it is faint."""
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


def is_object(logits: Tensor) -> Tensor:
    """Mark the rows that do not predict the class of the majority, which is taken for background."""
    classes = logits.argmax(-1)
    is_common = 2 * classes.flatten().bincount() > classes.numel()
    return ~is_common[classes]


def has_background(logits: Tensor) -> bool:
    """Return whether one class takes most of the softmax, as none does where each has its own sigmoid."""
    return bool(logits.softmax(-1).flatten(0, -2).mean(0).max() > 0.5)


def row_weights(logits: Tensor) -> Tensor:
    """Return weights of mean 1, under which all the background counts at most half as much as the objects."""
    objects = is_object(logits)
    background = (objects.sum() / (2 * (~objects).sum())).clamp(_BACKGROUND, 1)
    weights = torch.where(objects, 1.0, background).to(logits.dtype)
    return weights / weights.mean()


def score_weight(scores: Tensor) -> Tensor:
    """Return one over the squared size of some probabilities, plus one for images without objects."""
    return 1 / (1 + scores.square().sum())


def box_weights(boxes: Tensor, confidence: Tensor) -> Tensor:
    """Weigh each coordinate's error as a share of the box's side, and by the squared confidence."""
    first, second = boxes.chunk(2, -1)
    sides = second - first if (second >= first).all() else second  # corners, or a centre and sides
    sides = sides.clamp(min=_SMALLEST * float(sides.max()) + 1e-9) if sides.numel() else sides
    return confidence[..., None].square() * score_weight(confidence) / torch.cat([sides, sides], -1).square()


def confidence_of(boxes: Tensor, logits: list[Tensor], scores: list[Tensor]) -> Tensor:
    """Return how sure each box is to hold an object, by whichever other output has a row for each."""
    rows = boxes.shape[:-1]
    found = [is_object(t).to(boxes.dtype).clamp(min=_BACKGROUND) for t in logits if t.shape[:-1] == rows]
    found += [t if t.shape == rows else t.amax(-1) for t in scores if rows in (t.shape, t.shape[:-1])]
    return found[0] if found else boxes.new_ones(rows)
