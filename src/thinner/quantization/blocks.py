"""Rounding a matrix into a block format, so that its errors cancel on both of its sides.

A change E of the weights is taken to do the damage tr(G E H E^T) / 2, where H is the second moment of the
layer's inputs, and G that of the gradients at its outputs. Each column's error is made up for by later
columns, as in GPTQ (Frantar et al., 2023), and each stage of rows by later rows, after YAQA (Tseng et al.,
2025).
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from thinner.core.linalg import reversed_cholesky
from thinner.nn.weight_formats import BlockFormat, Fields, FloatFormat, WeightFormat
from thinner.quantization.rounding import feed_back, feedback_from

_STAGES = 8
_MOST_ROWS, _CACHED = 2048, 2**17
"""So many rows are rounded at a time, and the steps are searched for so many weights at a time."""
_SAMPLED_ROWS = 32


class Moments(NamedTuple):
    """The second moments of a layer's inputs, in the form that rounding needs."""

    order: Tensor
    """The columns, the largest moment first."""
    feedback: Tensor
    costs: Tensor
    """What a unit of error in each column still costs once the later ones have made up for it."""

    @classmethod
    def of(cls, covariance: Tensor) -> Self:
        """Factorize a damped covariance."""
        order, root = _factorized(covariance)
        return cls(order, feedback_from(root), root.diagonal().square()[order.argsort()])

    def solve(self, right: Tensor) -> Tensor:
        """Return the covariance's inverse times a matrix."""
        solved = torch.linalg.solve_triangular(
            self.feedback.T, right[self.order], upper=True, unitriangular=True
        )
        solved /= self.costs[self.order, None]
        solved = torch.linalg.solve_triangular(self.feedback, solved, upper=False, unitriangular=True)
        return solved[self.order.argsort()]


def round_matrix(
    weight: Tensor, format: WeightFormat, inputs: Moments, gradients: Tensor | None = None
) -> Tensor:
    """Return the bytes of each row. With `gradients`, a damped covariance, rows make up for each other."""
    if isinstance(format, FloatFormat):
        return format.encode(weight.to(inputs.costs.device))
    if gradients is None:
        parts = (part.to(inputs.costs) for part in weight.split(_MOST_ROWS))
        return torch.cat([_round_rows(part, format, inputs) for part in parts])
    order, root = _factorized(gradients)
    weight, stages = weight[order], []
    errors = torch.zeros_like(weight)
    for rows in _stages(len(weight)):
        earlier = root[: rows.start, rows].T @ errors[: rows.start]
        aim = weight[rows] + torch.linalg.solve_triangular(root[rows, rows].T, earlier, upper=False)
        stages.append(_round_rows(aim, format, inputs))
        errors[rows] = weight[rows] - format.decode(stages[-1])
    return torch.cat(stages)[order.argsort()]


def rounded_inputs(x: Tensor, block: int | None) -> Tensor:
    """Return a layer's inputs as the runtime multiplies them, given its format's `input_block`."""
    if block is None:
        return x
    blocks = x.unflatten(-1, (-1, block))
    step = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks * _inverse(step)).round() * step).flatten(-2)


def row_costs(gradients: Tensor) -> Tensor:
    """Return what a unit of error in each row still costs once the later stages have made up for it."""
    order, root = _factorized(gradients)
    return torch.cat([root[rows, rows].square().sum(1) for rows in _stages(len(root))])[order.argsort()]


def expected_damage(
    weight: Tensor, formats: list[WeightFormat], rows: Tensor, columns: Tensor
) -> list[float]:
    """Estimate the damage of each format on a sample of the rows, given the costs of rows and columns."""
    sizes = torch.cat([part.to(columns).square() @ columns for part in weight.split(_MOST_ROWS)])
    shares = (rows * sizes).double().cumsum(0)
    marks = (torch.arange(_SAMPLED_ROWS).to(shares) + 0.5) / _SAMPLED_ROWS * shares[-1]
    drawn = torch.searchsorted(shares, marks)
    sample = weight[drawn.to(weight.device)].to(columns)

    def relative_error(format: WeightFormat) -> float:
        if isinstance(format, FloatFormat):
            rounded = format.decode(format.encode(sample))
        else:
            grid = _Grid.fitted(sample, format, columns)
            rounded = grid.nearest(sample.view(len(sample), -1, format.group)).flatten(1)
        return float(((rounded - sample).square() @ columns / (sizes[drawn] + 1e-30)).mean())

    return [float(shares[-1]) / 2 * relative_error(format) for format in formats]


def _factorized(covariance: Tensor) -> tuple[Tensor, Tensor]:
    order = covariance.diagonal().argsort(descending=True, stable=True)
    return order, reversed_cholesky(covariance[order[:, None], order])


def _stages(rows: int) -> Iterator[slice]:
    size = -(-rows // _STAGES)
    return (slice(start, start + size) for start in range(0, rows, size))


def _round_rows(weight: Tensor, format: BlockFormat, inputs: Moments) -> Tensor:
    grid = _Grid.fitted(weight, format, inputs.costs)
    groups, of_column = grid.by_group(), (inputs.order // format.group).tolist()
    exact = weight.T[inputs.order]
    rounded = feed_back(exact, inputs.feedback, lambda column, aim: groups[of_column[column]].nearest(aim))
    return grid.pack(rounded[inputs.order.argsort()].T).view(len(weight), -1)


class _Grid(NamedTuple):
    """The values that each group's weights can take. The tensors are (rows, groups, 1)."""

    format: BlockFormat
    fields: Fields
    level: Callable[[Tensor], Tensor]
    step: Tensor
    inverse: Tensor
    base: Tensor | None

    @classmethod
    def fitted(cls, weight: Tensor, format: BlockFormat, costs: Tensor) -> Self:
        """Choose the steps and bases with the least squared error, in which each column has a cost."""
        level, costs = _nearest_level(format, weight.device), costs.view(-1, format.group)
        costs = costs / costs.sum(1, keepdim=True)
        parts = weight.reshape(len(weight), -1, format.group).split(max(1, _CACHED // weight.shape[1]))
        best = torch.cat([_search(part, costs, format, level) for part in parts])
        fields = _stored(format, *best.reshape(-1, format.block // format.group, 2).unbind(2))
        step, base = format.grid(fields)
        step, base = step.view(len(weight), -1, 1), None if base is None else base.view(len(weight), -1, 1)
        return cls(format, fields, level, step, _inverse(step), base)

    def by_group(self) -> list[Self]:
        """Split the grid into one for each group of columns, with tensors of the shape (1, rows)."""
        step, inverse = (each.permute(1, 2, 0).contiguous() for each in (self.step, self.inverse))
        bases = [None] * len(step) if self.base is None else self.base.permute(1, 2, 0).contiguous()
        return [
            self._replace(step=s, inverse=i, base=b) for s, i, b in zip(step, inverse, bases, strict=True)
        ]

    def nearest(self, x: Tensor) -> Tensor:
        """Return the nearest values."""
        values = self._levels(x).mul_(self.step)
        return values if self.base is None else values.add_(self.base)

    def pack(self, weight: Tensor) -> Tensor:
        """Return the bytes of each block."""
        levels = self._levels(weight.reshape(len(weight), -1, self.format.group)).reshape(
            -1, self.format.block
        )
        if isinstance(known := self.format.levels, range):
            codes = levels - known.start
        else:
            codes = torch.bucketize(levels, levels.new_tensor(known), out_int32=True)
        return self.format.pack({**self.fields, "codes": codes.to(torch.uint8)})

    def _levels(self, x: Tensor) -> Tensor:
        return self.level((x if self.base is None else x - self.base) * self.inverse)


def _search(groups: Tensor, costs: Tensor, format: BlockFormat, level: Callable[[Tensor], Tensor]) -> Tensor:
    """Return each group's step and base. They are fitted to each candidate's levels by least squares."""
    mean = (groups * costs).sum(-1, keepdim=True) * format.has_base
    weighted = (groups - mean) * costs
    best, most = groups.new_zeros(*groups.shape[:2], 2), torch.full_like(mean, -1)
    for scaled in _candidates(groups, format):
        levels = level(scaled)
        centre = (levels * costs).sum(-1, keepdim=True) if format.has_base else 0
        levels = levels.sub_(centre) if format.has_base else levels
        product = (levels * weighted).sum(-1, keepdim=True)
        step = product / levels.square_().mul_(costs).sum(-1, keepdim=True).clamp_(min=1e-12)
        explained = step * product
        best = torch.where(explained > most, torch.cat([step, mean - step * centre], -1), best)
        most = torch.maximum(most, explained)
    return best


def _candidates(groups: Tensor, format: BlockFormat) -> Iterator[Tensor]:
    """Yield the weights in units of one step after another, about that which just covers them."""
    low, high, levels = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True), format.levels
    reach = min(0.3, 3 / len(levels))
    if format.has_base:
        low = low.clamp(max=0) if format.multipliers else low
        unit = (groups - low) * _inverse(high - low)
        for wider in (-0.4, -0.2, 0, 0.2, 0.4, 0.7, 1, 1.5):
            yield from (
                unit * (levels[-1] + wider) - wider * below for below in (0.2, 0.8)[: 1 + bool(wider)]
            )
        return
    peak = torch.where(high > -low, high, low)
    unit = groups * _inverse(peak if format.signed_steps else -peak.abs())
    ends = levels[0], *([] if isinstance(levels, range) else [levels[-1]])
    for end in ends:
        yield from (unit * (end * (1 + reach * share / 6)) for share in range(-5, 7))


def _stored(format: BlockFormat, steps: Tensor, bases: Tensor) -> Fields:
    """Round each group's step and base, given as (blocks, groups), to what a block can hold."""
    if not (multipliers := format.multipliers):
        return {"step": steps.to(format.dtype), "base": bases.to(format.dtype)}
    fields, end = {}, multipliers.start or multipliers[-1]
    for name, values in (("step", steps), ("base", (-bases).clamp(min=0))):
        fields[name] = unit = (values.gather(1, values.abs().argmax(1, keepdim=True)) / end).to(format.dtype)
        multiples = (values * _inverse(unit.float())).round().clamp(multipliers.start, multipliers[-1])
        fields[f"{name}s"] = (multiples - multipliers.start).to(torch.uint8)
    return fields


def _nearest_level(format: BlockFormat, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return a function that rounds to the levels. It may change its argument."""
    low, high = format.levels[0], format.levels[-1]
    if isinstance(format.levels, range):
        return lambda x: x.round_().clamp_(low, high)
    table = _by_halves(tuple(format.levels), device)
    return lambda x: table.index_select(0, x.clamp_(low, high).sub_(low).mul_(2).int().flatten()).view(
        x.shape
    )


@cache
def _by_halves(levels: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the nearest level in each half unit from the lowest level up. Whole levels meet at halves."""
    known = torch.tensor(levels, dtype=torch.float32, device=device)
    middles = torch.arange(levels[0], levels[-1] + 1, 0.5, device=device) + 0.25
    return known[(middles[:, None] - known).abs().argmin(1)]


def _inverse(values: Tensor) -> Tensor:
    return values.reciprocal().nan_to_num(0, 0, 0)
