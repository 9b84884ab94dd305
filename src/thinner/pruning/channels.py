"""Ordering each group's units for removal, with the damage of each step, for `compress` to choose from."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from thinner.calibration.consumers import Consumer, consumers
from thinner.calibration.statistics import Statistics
from thinner.core.progress import track
from thinner.graph import Graph, Group
from thinner.graph.layers import Layer
from thinner.pruning.surgeon import GroupReader, greedy, in_order, invert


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
    pairs = (weight.T @ moments.gradients @ weight) * moments.inputs[flat][:, flat].addr(mean, mean)
    pairs = pairs.view(*columns.shape, *columns.shape).sum((1, 3)).double()
    return pairs.diagonal() + 2 * pairs.tril(-1).sum(1)
