"""Finding the layers that read each group's channels, and the columns of their weights that do."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from thinner.graph import Graph, Group
from thinner.graph.layers import Layer


class Consumer(NamedTuple):
    """A layer that reads a group."""

    layer: Layer
    columns: Tensor
    """Shape (width, k): the columns of the layer's matrix that each unit feeds."""


def consumers(graph: Graph, layers: Iterable[Layer]) -> dict[Group, list[Consumer]]:
    """Return the consumers of each free group whose channels, in eval mode, reach nothing but `layers`."""
    layer_of = {op: layer for layer in layers for op in layer.ops}
    evaluated = set(graph.traces[0].ops)
    found = {}
    for group in graph.free:
        readers = list(dict.fromkeys(layer_of.get(op) for op, _ in group.sinks if op in evaluated))
        places = {layer: graph.positions(group, layer.inputs) for layer in readers if layer}
        if readers and None not in readers and all(at is not None for at in places.values()):
            found[group] = [
                Consumer(layer, columns_of(layer, torch.as_tensor(at))) for layer, at in places.items()
            ]
    return found


def columns_of(layer: Layer, channels: Tensor) -> Tensor:
    """Spread input channels, along the last axis, to the matrix columns that they feed."""
    return (channels[..., None] * layer.area + torch.arange(layer.area)).flatten(-2)
