"""Putting each group's units in another order, which leaves the function as it is."""

from collections.abc import Mapping
from typing import TypeAlias

import torch
from torch import Tensor

from thinner.core.outputs import outputs_on, same_outputs
from thinner.core.state import clone
from thinner.core.weights import named_tensors
from thinner.graph import Graph, Group

Orders: TypeAlias = Mapping[Group, Tensor]
"""For each place in a group, the unit that moves there."""


def reorder(tensors: Mapping[str, Tensor], orders: Orders) -> None:
    """Move the units within a model's tensors."""
    for group, order in orders.items():
        for member in group.members:
            tensor = tensors[member.tensor].detach()
            places = torch.as_tensor(member.positions, device=tensor.device)
            moved = tensor.index_select(member.axis, places[order.to(tensor.device)].flatten())
            tensor.index_copy_(member.axis, places.flatten(), moved)


def harmless(graph: Graph, orders: Orders) -> dict[Group, Tensor]:
    """The orders that are seen to preserve the model's outputs."""
    want = outputs_on(graph.model, graph.batches)

    def passing(groups: list[Group]) -> list[Group]:
        reorder(named_tensors(model := clone(graph.model)), {group: orders[group] for group in groups})
        if same_outputs(outputs_on(model, graph.batches), want):
            return groups
        half = len(groups) // 2
        return passing(groups[:half]) + passing(groups[half:]) if half else []

    return {group: orders[group] for group in passing(list(orders))}
