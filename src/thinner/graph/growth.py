"""Widening a model by copying channels, which is the reverse of a cut."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinner.graph.channels import Cut, Graph
from thinner.graph.groups import Group
from thinner.graph.labels import Axis, is_fixed


class Growth(Cut):
    """How often each unit of some groups is to occur. It is a cut that keeps positions more than once.

    A copy follows its original on every axis, so sums, concatenations and reshapes still line up.
    `noise`, from 0 to 1, is how unevenly the copies share each weight that read the original.
    """

    def __init__(
        self, graph: Graph, counts: Mapping[Group, NDArray[np.int64]], noise: float = 0.0, seed: int = 0
    ) -> None:
        super().__init__(graph, {})
        self.removed = {group: np.empty(0, np.int64) for group in counts}
        self.noise, self.seed = noise, seed
        self._counts = np.ones(len(self._gone), np.int64)
        for group, times in counts.items():
            assert not group.frozen and min(times) >= 1, "growth removes nothing"
            self._counts[group.start : group.start + group.width] = times
        readers = (member for group in counts for member in group.with_role("consumes"))
        self._summed = {id(graph.tensors[member.tensor][member.axis]) for member in readers}

    def kept(self, axis: Axis) -> NDArray[np.int64] | None:
        """Return the position from which each new one comes, or None if the axis stays as it is."""
        if is_fixed(axis):
            return None
        if id(axis) not in self._kept:
            units = self.graph.units(axis)
            counts = self._counts[units]
            self._kept[id(axis)] = axis, _repeat_runs(units, counts) if counts.max() > 1 else None
        return self._kept[id(axis)][1]

    def adjust(self, tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
        """Share each weight that sums over a unit among the unit's copies, in place."""
        for dim, axis in enumerate(axes):
            if id(axis) in self._summed and (sources := self.kept(axis)) is not None:
                generator = torch.Generator().manual_seed(self.seed + int(axis[0]))
                _share(tensor.movedim(dim, -1), sources, self.noise, generator)
        return tensor


def _repeat_runs(units: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the source of each new position. A run of one unit's, such as a head's, repeats whole."""
    runs = np.cumsum(np.diff(units, prepend=units[0]) != 0)
    sources = np.repeat(np.arange(len(units)), counts)
    copy = np.arange(len(sources)) - np.repeat(np.cumsum(counts) - counts, counts)
    return sources[np.lexsort((sources, copy, runs[sources]))]


def _share(weight: Tensor, sources: NDArray[np.int64], noise: float, generator: torch.Generator) -> None:
    """Divide weights among copies along the last axis: each takes its part and leaves the rest to the next.

    Of the two subtractions, one has an operand of at least half the other and so does not round.
    The parts therefore add up to the weight exactly, in any dtype.
    """
    order, counts = np.argsort(sources, kind="stable"), np.bincount(sources)
    firsts = np.cumsum(counts) - counts
    for turn in range(counts.max() - 1):
        shared = counts > turn + 1
        this, following = (torch.as_tensor(order[firsts[shared] + turn + step]) for step in (0, 1))
        whole = weight[..., this]
        jitter = torch.empty(whole.shape).uniform_(1 - noise, 1 + noise, generator=generator)
        rest = whole - whole * (jitter / torch.as_tensor(counts[shared] - turn)).to(whole)
        weight[..., this], weight[..., following] = whole - rest, rest
