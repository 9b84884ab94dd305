"""Giving a model's pooled outputs the mean and the spread of the original's.

An object fills more of a smaller map, so a network that pools over fewer positions grows too sure of itself.
Its answers stay, but its divergence from the original would say otherwise.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.nests import walk
from thinner.core.outputs import Outputs, outputs_on
from thinner.graph import Graph
from thinner.graph.layers import VIEWS, Layer

_FEWEST_ROWS = 16


class Match(NamedTuple):
    """One gain for all of an output's columns, and a shift for each."""

    gain: Tensor
    shift: Tensor

    def __call__(self, y: Tensor) -> Tensor:
        return self.gain * y + self.shift


def matched(got: Sequence[Tensor], wanted: Sequence[Tensor]) -> Match:
    """Return the match from some batches of an output to those of the original's. Few rows change nothing."""
    ours, theirs = torch.cat(list(got)), torch.cat(list(wanted))
    if len(ours) < _FEWEST_ROWS:
        return Match(ours.new_ones(()), torch.zeros_like(ours[0]))
    gain = (theirs.var(0).sum() / ours.var(0).sum()).sqrt().nan_to_num(1.0, 1.0)
    return Match(gain, theirs.mean(0) - gain * ours.mean(0))


def find_heads(graph: Graph, layers: Sequence[Layer], outputs: Outputs) -> dict[str, Layer]:
    """Return the layers with a bias that each make one output, a vector for each sample, by its name."""
    if outputs.transform or outputs.finds_objects:
        return {}
    trace, heads = graph.traces[0], {}
    names = [name for name, _ in walk(outputs_on(graph.model, [trace.batch])[0])]
    by_op = {layer.ops[0]: layer for layer in layers if len(layer.ops) == 1 and layer.bias}
    for name, output in zip(names, trace.outputs, strict=True):
        value = output
        while value.producer and value.producer.name in VIEWS | {"flatten", "squeeze"}:
            value = value.producer.inputs[0]
        layer = by_op.get(value.producer)  # type: ignore[arg-type]
        if (
            layer
            and name in outputs.kinds
            and output.shape[1:] == (len(layer.outputs),)
            and not output.readers
        ):
            heads[name] = layer
    return heads


def match_heads(
    model: nn.Module,
    heads: Mapping[str, Layer],
    batches: Sequence[Batch],
    wanted: Sequence[Mapping[str, Tensor]],
    outputs: Outputs,
) -> None:
    """Scale and shift a model's heads in place, towards the original's outputs on some batches."""
    got = list(map(outputs.select, outputs_on(model, batches), batches))
    for name, layer in heads.items():
        match = matched([each[name] for each in got], [each[name] for each in wanted])
        bias = model.get_parameter(str(layer.bias)).detach()
        layer.set_matrix(model, match.gain * layer.matrix(model))
        bias.copy_(match(bias))
