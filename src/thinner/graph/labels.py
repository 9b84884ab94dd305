"""Labels for the positions of every axis. Positions whose labels are tied can only go together."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Axis: TypeAlias = NDArray[np.int64]
"""One label for each position. A negative label marks a position that never was a channel."""


@dataclass(frozen=True)
class Reason:
    """Why some channels cannot be cut."""

    why: str
    op: str = ""
    module: str = ""

    def __str__(self) -> str:
        where = " in ".join(filter(None, (self.op, self.module)))
        return f"{self.why} ({where})" if where else self.why


class _Grid(NamedTuple):
    flat: Axis
    factors: list[Axis]
    reason: Reason


class Labels:
    """A union-find over labels, vectorised, in which each set is free or frozen for a reason."""

    def __init__(self) -> None:
        self.count = 0
        self._parent = np.arange(1024)
        self._frozen = np.zeros(1024, np.int64)  # at each root: a reason's number, or 0
        self._numbers: dict[Reason, int] = {}
        self._grids: list[_Grid] = []
        self.heads: list[Axis] = []
        """Axes along which a product runs in parallel. They are the first choice to carry a cut."""
        self.copies: list[Axis] = []
        """Axes that only repeat a tensor. They are the last choice."""
        self.all_or_none: list[Axis] = []
        """Axes that freeze whole as soon as one position does."""

    @property
    def reasons(self) -> list[Reason]:
        """The reasons for freezing. Reason number n is at index n - 1."""
        return list(self._numbers)

    def fresh(self, size: int) -> Axis:
        """Return an axis of new, free labels."""
        start, self.count = self.count, self.count + size
        if self.count > (room := len(self._parent)):
            self._parent = np.concatenate([self._parent, np.arange(room, 2 * self.count)])
            self._frozen = np.pad(self._frozen, (0, 2 * self.count - room))
        return np.arange(start, self.count)

    def fixed(self, size: int, reason: Reason) -> Axis:
        """Return an axis that freezes whatever is tied to it. It takes no memory, however long."""
        return np.broadcast_to(np.int64(-self._number(reason)), (size,))

    def find(self, labels: Axis) -> Axis:
        """Return the root of each label's set. No label may be negative."""
        roots = self._parent[labels]
        while not np.array_equal(self._parent[roots], roots):
            above = self._parent[roots]
            self._parent[roots] = self._parent[above]
            roots = above
        self._parent[labels] = roots
        return roots

    def frozen(self, axis: Axis) -> NDArray[np.int64]:
        """Return, for each position, the number of the reason that freezes it, or 0."""
        if is_fixed(axis):
            return np.broadcast_to(-axis[:1], axis.shape)
        return np.where(axis < 0, -axis, self._frozen[self.find(np.maximum(axis, 0))])

    def tie(self, a: Axis, b: Axis) -> None:
        """Make position i of `a` go exactly when position i of `b` goes."""
        if a is b or (is_fixed(a) and is_fixed(b)):
            return
        if not (real := (a >= 0) & (b >= 0)).all():
            self._mark(a[b < 0], -b[b < 0])
            self._mark(b[a < 0], -a[a < 0])
            a, b = a[real], b[real]
        while len(a):
            a, b = self.find(a), self.find(b)
            a, b = np.minimum(a, b)[a != b], np.maximum(a, b)[a != b]
            self._parent[b] = a
            self._mark(b, self._frozen[b])

    def freeze(self, axes: Iterable[Axis], reason: Reason) -> None:
        """Keep every position of these axes."""
        for axis in axes:
            if not is_fixed(axis):
                self._mark(axis, np.full(len(axis), self._number(reason)))

    def grid(self, flat: Axis, factors: list[Axis], reason: Reason) -> None:
        """Note that `flat` runs over every combination of `factors`, the last one fastest."""
        self._grids.append(_Grid(flat, factors, reason))

    def resolve_grids(self) -> None:
        """Let one factor of each grid carry the cut, and freeze the others.

        Choices that are forced come first, since they narrow the rest. Then come heads, then size.
        """
        pending = self._grids
        while pending:
            undecided = [grid for grid in pending if not self._resolve_if_forced(grid)]
            if len(undecided) == len(pending):
                undecided = self._resolve_by_preference(pending)
            pending = undecided[::-1]  # freezes travel both ways through a network
        while sum(map(self._spread, self.all_or_none)):
            self.all_or_none.reverse()

    def _spread(self, axis: Axis) -> bool:
        numbers = self.frozen(axis)
        if partly := bool(numbers.any() and not numbers.all()):
            self.freeze([axis], self.reasons[numbers.max() - 1])
        return partly

    def _resolve_if_forced(self, grid: _Grid) -> bool:
        free = self._free_factors(grid)
        if len(free) <= 1:
            self._carry(grid, free[0] if free else None)
        return len(free) <= 1

    def _resolve_by_preference(self, grids: list[_Grid]) -> list[_Grid]:
        rank = np.zeros(self.count + 1, np.int8)
        for axes, value in ((self.copies, -1), (self.heads, 1)):
            for axis in axes:
                rank[self.find(axis[axis >= 0])] = value
        ranks = [[np.sign(rank[self.find(f[f >= 0])].sum()) for f in grid.factors] for grid in grids]
        any_heads = any(1 in row for row in ranks)
        left = []
        for grid, row in zip(grids, ranks, strict=True):
            if any_heads and 1 not in row:
                left.append(grid)
            else:
                order = sorted((row[i], len(grid.factors[i]), i) for i in self._free_factors(grid))
                self._carry(grid, order[-1][-1] if order else None)
        return left

    def _free_factors(self, grid: _Grid) -> list[int]:
        if self.frozen(grid.flat).all():
            return []
        return [i for i, factor in enumerate(grid.factors) if not self.frozen(factor).all()]

    def _carry(self, grid: _Grid, carrier: int | None) -> None:
        reason = grid.reason
        if carrier is None:
            cause = next(n for axis in (grid.flat, *grid.factors) if (n := self.frozen(axis)).all())
            reason = self.reasons[cause[0] - 1]
            self.freeze([grid.flat], reason)
        for i, factor in enumerate(grid.factors):
            if i != carrier:
                self.freeze([factor], reason)
            else:
                inner = int(np.prod([len(f) for f in grid.factors[i + 1 :]]))
                self.tie(grid.flat, np.resize(np.repeat(factor, inner), len(grid.flat)))

    def _mark(self, labels: Axis, numbers: NDArray[np.int64]) -> None:
        wanted = (labels >= 0) & (numbers > 0)
        roots, numbers = self.find(labels[wanted]), numbers[wanted]
        first = self._frozen[roots] == 0
        self._frozen[roots[first]] = numbers[first]

    def _number(self, reason: Reason) -> int:
        return self._numbers.setdefault(reason, len(self._numbers) + 1)


def is_fixed(axis: Axis) -> bool:
    """Return whether the axis came from `Labels.fixed`, or is empty."""
    return not len(axis) or (axis[0] < 0 and (axis.strides[0] == 0 or len(axis) == 1))
