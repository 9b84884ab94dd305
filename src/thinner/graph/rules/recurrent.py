"""Rules for recurrent layers and packed sequences."""

from math import prod

import numpy as np

from thinner.graph.flow import Flow
from thinner.graph.rules.table import op_rule


@op_rule("lstm gru rnn_tanh rnn_relu")
def recurrent(flow: Flow) -> None:
    """One hidden size serves every layer, direction and gate, so all lose the same units."""
    *steps, features = flow.axes()
    states = flow["hx"] if isinstance(flow["hx"], list) else [flow["hx"]]
    # An LSTM with a projection has a narrower hidden state than cell.
    hidden, cell = flow.axes(states[0])[-1], flow.axes(states[-1])[-1]
    if len(hidden) == len(cell):
        flow.tie(hidden, cell)
    directions = 2 if flow["bidirectional"] else 1
    both = np.tile(hidden, directions)
    count = len(flow["params"]) // (flow["num_layers"] * directions)
    for start in range(0, len(flow["params"]), count):
        weights = flow["params"][start : start + count]
        columns = [features if start < count * directions else both, hidden, cell]
        for matrix, consumed in zip((w for w in weights if w.ndim == 2), columns, strict=False):
            flow.tie(flow.axes(matrix)[1], consumed)
            flow.reduces(matrix, 1)
            flow.facts.sources.append((matrix, 0))
            flow.costs(*flow.axes(matrix), times=prod(map(len, steps)))
        if len(hidden) != len(cell):
            flow.tie(flow.axes(weights.pop())[0], hidden)
        for weight in weights:
            flow.tie(flow.axes(weight)[0], np.resize(cell, weight.shape[0]))
    flow.freeze(*steps, *(axis for state in states for axis in flow.axes(state)[:-1]))
    flow.emit([*steps, both], to=flow.op.outputs[:1])
    for state, final in zip(states, flow.op.outputs[1:], strict=True):
        flow.emit(flow.axes(state), to=[final])


@op_rule("_pack_padded_sequence")
def pack(flow: Flow) -> None:
    axes = flow.axes()
    flow.freeze(*axes[:2])
    flow.emit([None, *axes[2:]], to=flow.op.outputs[:1])


@op_rule("_pad_packed_sequence")
def unpack(flow: Flow) -> None:
    flow.emit([None, None, *flow.axes()[1:]], to=flow.op.outputs[:1])
