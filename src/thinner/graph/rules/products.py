"""Rules for matrix products, attention, recurrent layers and their packed sequences."""

from collections import Counter
from math import prod

import numpy as np

from thinner.graph.flow import Flow, op_rule
from thinner.graph.trace import Value


@op_rule("linear")
def linear(flow: Flow) -> None:
    flow.einsum("...i,oi->...o" if flow["weight"].ndim == 2 else "...i,i->...", flow.x, flow["weight"])
    _add(flow, flow["bias"])


@op_rule("bilinear")
def bilinear(flow: Flow) -> None:
    flow.einsum("...i,...j,oij->...o", *flow.op.inputs[:3])
    _add(flow, flow["bias"])


@op_rule("matmul mm bmm mv dot vdot addmm baddbmm addmv")
def matmul(flow: Flow) -> None:
    *bias, a, b = [value for value in flow.op.inputs if value is not flow["out"] or value is flow.x]
    rows, columns = ("m" if a.ndim > 1 else ""), ("n" if b.ndim > 1 else "")
    flow.einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", a, b)
    _add(flow, *bias)


@op_rule("_grouped_mm")
def experts(flow: Flow) -> None:
    """Rows go to one of several matrices. The kernel needs whole 16-byte words, so units hold eight."""
    if [value.ndim for value in flow.op.inputs] != [2, 3, 1]:
        return flow.freeze_inputs()
    flow.einsum("mk,_kn,_->mn")
    for axis in flow.axes(flow["mat2"])[1:]:
        flow.tie(axis, np.repeat(axis[::8], 8)[: len(axis)])


@op_rule("einsum")
def einsum(flow: Flow) -> None:
    equation = flow["equation"].replace(" ", "")
    if "->" not in equation:
        once = sorted(
            letter for letter, count in Counter(equation).items() if count == 1 and letter.isalpha()
        )
        equation += "->..." + "".join(once)
    flow.einsum(equation)


def _add(flow: Flow, bias: Value | None = None) -> None:
    if bias:
        flow.broadcast(flow.axes(flow.out), flow.axes(bias))


@op_rule("scaled_dot_product_attention")
def attention(flow: Flow) -> None:
    """Heads carry the cut. Where queries share keys, they go together with the head that they share."""
    (*q, queries, size), (*k, keys, key_size), (*v, values, value_size) = (
        flow.axes(flow[name]) for name in ("query", "key", "value")
    )
    if flow["enable_gqa"] and len(k[-1]) > 1:
        flow.tie(k[-1], v[-1])
        flow.labels.heads.append(k[-1])
        k[-1] = v[-1] = np.repeat(k[-1], len(q[-1]) // len(k[-1]))
    batch = flow.broadcast(q, k, v)
    flow.labels.heads += batch
    if flow["attn_mask"]:
        flow.broadcast([*batch, queries, keys], flow.axes(flow["attn_mask"]))
    flow.freeze(queries, keys, values)
    flow.tie(size, key_size)
    flow.reduces(flow["query"], -1)
    if flow["scale"] is None:
        flow.freeze(size, why="the scale of attention follows the size of its keys")
    flow.costs(*batch, queries, keys, size)
    flow.costs(*batch, queries, keys, value_size)
    flow.emit([*batch, queries, value_size])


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
