"""Where a group's units lie: in which weights, and in which activations."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from thinner.core.weights import at_least_float32
from thinner.graph import Graph, Group, Member, Op, Value


class ActivationSite(NamedTuple):
    """An axis of a tensor that an op reads or makes."""

    op: Op
    value: Value
    dim: int


class GroupSite(NamedTuple):
    """A site that holds a whole group."""

    site: ActivationSite
    positions: Tensor
    """Shape (width, k): row u holds the positions of unit u."""


def filters(graph: Graph, group: Group) -> list[Member]:
    """Return the weights that make the group's units or, if none does, all that hold them."""
    return group.with_role("produces") or _learned(graph, group.members) or group.members


def outlets(graph: Graph, group: Group) -> list[Member]:
    """Return the weights that gate each unit: those that read it or, if none does, all that hold it."""
    return group.with_role("consumes") or _learned(graph, group.members) or group.members


def _learned(graph: Graph, members: list[Member]) -> list[Member]:
    parameters = dict(graph.model.named_parameters())
    return [member for member in members if member.tensor in parameters]


def unit_rows(members: Iterable[Member], tensors: Mapping[str, Tensor]) -> Tensor:
    """Return each unit's slices of the tensors side by side, as (width, n) in at least float32."""
    slices = [tensors[m.tensor].detach().movedim(m.axis, 0)[torch.as_tensor(m.positions)] for m in members]
    return at_least_float32(torch.cat([part.flatten(1) for part in slices], 1))


def along(tensor: Tensor, dim: int) -> Tensor:
    """Sum a tensor over every axis but `dim`."""
    others = [d for d in range(tensor.ndim) if d != dim]
    return tensor.sum(others) if others else tensor


def places_read(graph: Graph) -> dict[Group, list[GroupSite]]:
    """Return each free group's sites that products and reductions read, in the example's run."""
    evaluated = set(graph.traces[0].ops)
    found = {}
    for group in graph.free:
        ops = [op for op in dict.fromkeys(op for op, _ in group.sinks) if op in evaluated]
        readers = [op for op in ops if graph.facts[op].macs] or ops
        reads = {value: op for op in readers for value in op.inputs if value.from_input}
        found[group] = [place for value, op in reads.items() for place in places(graph, group, op, value)]
    return found


def places(graph: Graph, group: Group, op: Op, value: Value) -> Iterator[GroupSite]:
    """Yield the axes of a value on which all of the group's units lie."""
    for dim, axis in enumerate(graph.axes[value]):
        if group in graph.groups_on(axis) and (positions := graph.positions(group, axis)) is not None:
            yield GroupSite(ActivationSite(op, value, dim), torch.as_tensor(positions))
