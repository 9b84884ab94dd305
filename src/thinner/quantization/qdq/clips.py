"""Leaving a ReLU6 to the rounding after it, which clips too. As an op, it costs a MobileNet 7% in time."""

from collections.abc import Collection
from math import inf
from typing import NamedTuple

from torch import Tensor

from thinner.quantization.qdq.graph import OnnxGraph
from thinner.quantization.qdq.layers import Layer, find_layers


class Clipped(NamedTuple):
    """A tensor that is a convolution's output, clipped from zero up, times a factor for each channel."""

    layer: Layer
    factors: Tensor
    ceiling: float
    """Where the channel that is clipped first ends."""


def ceiling_of(graph: OnnxGraph, name: str) -> float:
    """Return the upper end of the Clip that makes a tensor, if there is one whose lower end is 0."""
    clip = graph.made_by(name, "Clip")
    ends = [graph.constants.get(end) for end in clip.inputs[1:]] if clip else []
    return float(ends[1]) if len(ends) == 2 and ends[0] == 0 and ends[1] is not None else inf


def find_clipped(graph: OnnxGraph, multiplies: Collection[str]) -> dict[str, Clipped]:
    """Return the tensors made so. `multiplies` are the outputs of those that `Equalizer` added."""
    found = {}
    for node, layer in find_layers(graph).items():
        clip = graph.sole_reader(node.output)
        if (
            node.op == "Conv"
            and layer.can_change
            and clip
            and (ceiling := ceiling_of(graph, clip.output)) < inf
        ):
            last, factors = clip, layer.weight.new_ones(len(layer.weight))
            if (after := graph.sole_reader(clip.output)) and after.op == "Mul" and after.output in multiplies:
                last, factors = after, graph.constants[after.inputs[1]].flatten()
            found[last.output] = Clipped(layer, factors, ceiling * float(factors.min()))
    return found


def drop_clips(graph: OnnxGraph, multiplies: Collection[str], int8: Collection[str]) -> None:
    """Let the layers whose outputs are in `int8` write straight into a Round that ends within the ceiling."""
    for name, (layer, factors, ceiling) in find_clipped(graph, multiplies).items():
        rounding = graph.sole_reader(name)
        if (
            layer.node.output in int8
            and rounding
            and rounding.op == "Round"
            and not rounding.attributes["low"]
        ):
            top = rounding.attributes["high"] * float(graph.constants[rounding.inputs[1]])
            if top <= ceiling * (1 + 1e-6):
                layer.scale_outputs(factors)
                rounding.inputs[0] = layer.node.output
    graph.set_nodes(graph.nodes)
