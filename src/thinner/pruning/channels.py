"""Ordering each group's units for removal by the Optimal Brain Surgeon (Hassibi and Stork, 1993).

The Hessian of a layer's damage is the Kronecker product of its moments A and G. So the best repair for a lost
input, and the damage that then remains, follow from inv(A), which is updated after each removal.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple, Self

import torch
from torch import Tensor

from thinner.calibration.moments import Moments
from thinner.calibration.statistics import Statistics
from thinner.calibration.taps import Consumer, consumers
from thinner.core.linalg import ridge_solve
from thinner.core.progress import track
from thinner.graph import Graph, Group
from thinner.graph.layers import Layer

_ROUNDS = 24
_STEPS = 16


@dataclass
class GroupReader:
    """One layer that reads a group, reduced to the group's remaining units, each of `k` adjacent columns."""

    weight: Tensor
    """G^(1/2) W, of shape (outputs, units x k)."""
    inverse: Tensor
    """The rows and columns of inv(A) that belong to the units."""
    k: int

    @classmethod
    def of(cls, weight: Tensor, moments: Moments, inverse: Tensor, columns: Tensor) -> Self:
        """Build it from a layer's whole matrix and inv(A). Row u of `columns` lists those of unit u."""
        flat = columns.flatten().to(weight.device)
        return cls(moments.whitened(weight[:, flat]), inverse[flat][:, flat], columns.shape[1])

    def scores(self) -> Tensor:
        """Return each unit's damage after the best repair: trace(inv(K_uu) W_u^T W_u), with K = inv(A)."""
        if self.k == 1:
            return self.weight.square().sum(0) / self.inverse.diagonal()
        count = len(self.inverse) // self.k
        blocks = self.inverse.reshape(count, self.k, count, self.k).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        weights = self.weight.reshape(-1, count, self.k).permute(1, 2, 0)
        return torch.linalg.solve(blocks, weights @ weights.mT).diagonal(dim1=1, dim2=2).sum(1)

    def only(self, units: Tensor) -> Self:
        """Return a reader with only these units to choose from. The others stay in the layer."""
        columns = self._columns(units)
        return type(self)(self.weight[:, columns], self.inverse[columns[:, None], columns], self.k)

    def without(self, gone: Tensor, kept: Tensor) -> tuple[Self, Tensor]:
        """Remove units in order, and return the repaired reader and the damage that each removal adds."""
        out, rest = self._columns(gone), self._columns(kept)
        rows = self.inverse[out]
        root = torch.linalg.cholesky(rows[:, out])
        lost = torch.linalg.solve_triangular(root, self.weight[:, out].T, upper=False)
        links = torch.linalg.solve_triangular(root, rows[:, rest], upper=False)
        after = self.only(kept)
        after.weight.addmm_(lost.T, links, alpha=-1)
        after.inverse.addmm_(links.T, links, alpha=-1)
        return after, lost.square().reshape(len(gone), -1).sum(1)

    def _columns(self, units: Tensor) -> Tensor:
        return (units[:, None] * self.k + torch.arange(self.k, device=units.device)).flatten()


def greedy(readers: Sequence[GroupReader]) -> tuple[Tensor, Tensor]:
    """Return the order in which to remove units, cheapest first, and the damage that each removal adds.

    A wide group goes in blocks. Each block is picked from a shortlist by the same procedure, so that two
    units that stand in for each other are not both taken as cheap.
    """
    width = len(readers[0].inverse) // readers[0].k
    return _greedy(readers, width, ceil(width / _ROUNDS))


def _greedy(readers: Sequence[GroupReader], count: int, block: int) -> tuple[Tensor, Tensor]:
    alive = torch.arange(len(readers[0].inverse) // readers[0].k, device=readers[0].weight.device)
    order, damage = [], []
    for done in range(0, count, block):
        size = min(block, count - done)
        ranked = torch.stack([reader.scores() for reader in readers]).sum(0).argsort(stable=True)
        gone = ranked[:size]
        if size > 1:
            shortlist = ranked[: 2 * size]
            gone = shortlist[_greedy([r.only(shortlist) for r in readers], size, ceil(size / _STEPS))[0]]
        kept = torch.ones_like(alive, dtype=torch.bool).index_fill_(0, gone, False).nonzero()[:, 0]
        readers, added = zip(*(reader.without(gone, kept) for reader in readers), strict=True)
        order.append(alive[gone])
        damage.append(torch.stack(added).sum(0))
        alive = alive[kept]
    return torch.cat(order), torch.cat(damage)


def in_order(readers: Sequence[GroupReader], order: Tensor) -> Tensor:
    """Return the damage that each removal adds when the order is given."""
    order = order.to(readers[0].weight.device)
    return torch.stack([reader.without(order, order[:0])[1] for reader in readers]).sum(0)


def invert(moments: Moments) -> Tensor:
    """Return inv(A), in float64."""
    return torch.cholesky_inverse(torch.linalg.cholesky(moments.inputs.double()))


def compensate(weight: Tensor, covariance: Tensor, kept: Tensor) -> Tensor:
    """Return the weight on the `kept` columns that best reproduces the layer's output, by least squares."""
    rows = covariance[kept]
    lost = weight.index_fill(1, kept, 0)
    return weight[:, kept] + ridge_solve(rows[:, kept].double(), rows @ lost.T).T


class RemovalOrder(NamedTuple):
    """A group's units in the order of removal, and the damage that each removal adds."""

    order: Tensor
    damage: Tensor


def removal_orders(
    graph: Graph,
    groups: Sequence[Group],
    statistics: Statistics,
    *,
    scores: Mapping[Group, Tensor] | None = None,
    repaired: bool = True,
) -> dict[Group, RemovalOrder]:
    """Return the order in which each group's units should go, by `scores` or else greedily by damage.

    If `repaired`, the damage is what remains once the layers that read the group have made up for the loss.
    """
    readers = consumers(graph, statistics.moments)
    uses = Counter(layer for group in groups for layer, _ in readers.get(group, ()))
    inverses: dict[Layer, Tensor] = {}

    def view(layer: Layer, columns: Tensor) -> GroupReader:
        moments, inverse = statistics.moments[layer], inverses.pop(layer, None)
        inverse = invert(moments) if inverse is None else inverse
        uses[layer] -= 1
        if uses[layer]:
            inverses[layer] = inverse
        return GroupReader.of(layer.matrix(graph.model), moments, inverse, columns)

    found = {}
    for group in track(groups, "Ranking channels"):
        order = None if scores is None else scores[group].cpu().argsort(stable=True)
        if group in statistics.gates:
            gates = statistics.gates[group].cpu()
            order = gates.argsort(stable=True) if order is None else order
            found[group] = RemovalOrder(order, gates[order])
        elif group in readers:
            if order is None:
                order, damage = greedy([view(*consumer) for consumer in readers[group]])
            elif repaired:
                damage = in_order([view(*consumer) for consumer in readers[group]], order)
            if not repaired:
                each = [_unrepaired(graph, statistics, consumer, order) for consumer in readers[group]]
                damage = torch.stack(each).sum(0)
            found[group] = RemovalOrder(order.cpu(), damage.cpu())
    return found


def _unrepaired(graph: Graph, statistics: Statistics, consumer: Consumer, order: Tensor) -> Tensor:
    """Return the damage that each removal in turn adds at one consumer, if its other weights stay."""
    moments, columns = statistics.moments[consumer.layer], consumer.columns[order.cpu()]
    flat = columns.flatten()
    weight, mean = consumer.layer.matrix(graph.model)[:, flat].to(moments.mean), moments.mean[flat]
    pairs = (weight.T @ moments.weighted(weight)) * moments.inputs[flat][:, flat].addr(mean, mean)
    pairs = pairs.view(*columns.shape, *columns.shape).sum((1, 3)).double()
    return pairs.diagonal() + 2 * pairs.tril(-1).sum(1)
