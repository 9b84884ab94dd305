"""Translations to ONNX of the ops that torch's exporter does not know."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import INT64, opset18
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat, TInt

op: Any = opset18
"""Its annotations leave out the plain numbers that it takes while a graph is built."""

_GATES = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2], "rnn_tanh": [0], "rnn_relu": [0]}
"""Where torch keeps each of ONNX's gates."""


def translations() -> dict[Any, Callable[..., Any]]:
    """Return the exporter's table of translations, for the ops that are defined in this process."""
    table: dict[Any, Callable[..., Any]] = {torch.ops.thinner.recurrent.default: _recurrent}
    if hasattr(torch.ops.transformers, "grouped_mm_fallback"):
        table[torch.ops.transformers.grouped_mm_fallback.default] = _grouped_product
    return table


def _recurrent(
    x: TFloat,
    states: Sequence[TFloat],
    weights: Sequence[TFloat],
    kind: str,
    biased: bool,
    layers: int,
    both: bool,
) -> Sequence[TFloat]:
    directions, count = 2 if both else 1, 4 if biased else 2
    if len(weights) != layers * directions * count:
        raise NotImplementedError("ONNX has no LSTM with proj_size. Export it as .pt2.")
    width = weights[1].shape[1]  # type: ignore[index]
    rows = op.Constant(value_ints=[gate * width + row for gate in _GATES[kind] for row in range(width)])
    options: dict[str, Any] = {"hidden_size": width, "direction": "bidirectional" if both else "forward"}
    if kind == "gru":
        options["linear_before_reset"] = 1
    elif kind != "lstm":
        options["activations"] = [kind.removeprefix("rnn_").title()] * directions
    run, lasts = {"lstm": op.LSTM, "gru": op.GRU}.get(kind, op.RNN), []
    for start in range(0, layers * directions, directions):
        own = [op.Gather(w, rows) for w in weights[start * count : (start + directions) * count]]
        w, r, *biases = (
            op.Concat(*(op.Unsqueeze(t, [0]) for t in own[i::count]), axis=0) for i in range(count)
        )
        first = [op.Slice(state, [start], [start + directions], [0]) for state in states]
        y, *last = run(x, w, r, op.Concat(*biases, axis=1) if biased else None, None, *first, **options)
        x = op.Reshape(op.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, directions * width])
        lasts.append(last)
    return [x, *(op.Concat(*parts, axis=0) for parts in zip(*lasts, strict=True))]


def _grouped_product(x: TFloat, weights: TFloat, ends: TInt) -> TFloat:
    """Multiply each run of rows by the matrix of its expert. Rows past the last run give zeros."""
    ends = op.Cast(ends, to=INT64.dtype)
    start, parts = op.Constant(value_ints=[0]), []
    for expert in range(weights.shape[0]):  # type: ignore[index]
        end = op.Gather(ends, [expert])
        parts.append(op.MatMul(op.Slice(x, start, end, [0]), op.Gather(weights, expert)))
        start = end
    rest = op.Mul(op.Sub(op.Shape(x, end=1), start), op.Constant(value_ints=[0, 0, 1, 0]))
    return op.Pad(op.Concat(*parts, axis=0), rest)
