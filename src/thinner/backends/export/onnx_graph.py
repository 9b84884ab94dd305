"""Making an ONNX graph of a program: the ops that torch's exporter does not know, and the guards."""

import ast
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import onnx_ir as ir
import sympy
import torch
from onnxscript import INT64, opset18
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat, TInt
from torch.export import ExportedProgram

from thinner.backends.export.guards import Guards
from thinner.graph.edits.substitutions import NEGLIGIBLE

op: Any = opset18
"""Its annotations leave out the plain numbers that it takes while a graph is built."""

_GATES = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2], "rnn_tanh": [0], "rnn_relu": [0]}
"""Where torch keeps each of ONNX's gates."""
_FOLDED = ("Add", "Mul", "Max", "Min", "And", "Or")
_RELATIONS = {"==": "Equal", "<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual"}
_REAL = {"IntTrueDiv": "Div", "FloatTrueDiv": "Div", "FloatPow": "Pow", "OpaqueUnaryFn_sqrt": "Sqrt"}
_ROUNDED = {
    "FloorToInt": "Floor",
    "floor": "Floor",
    "CeilToInt": "Ceil",
    "ceiling": "Ceil",
    "RoundToInt": "Round",
}
_LONG, _DOUBLE = ir.DataType.INT64, ir.DataType.DOUBLE


def convert(program: ExportedProgram, inputs: list[str], outputs: list[str], opset: int | None) -> Any:
    """Return torch's ONNX form of a program, with each node named after its module."""
    translations: dict[Any, Callable[..., Any]] = {torch.ops.thinner.recurrent.default: _recurrent}
    if hasattr(torch.ops.transformers, "grouped_mm_fallback"):
        translations[torch.ops.transformers.grouped_mm_fallback.default] = _grouped_product
    converted = torch.onnx.export(
        program,
        input_names=inputs,
        output_names=outputs,
        opset_version=opset,
        custom_translation_table=translations,
        verbose=False,
    )
    assert converted, "without a file name, the exporter returns its program"
    made = converted.model.opset_imports[""]
    if opset and made != opset:
        raise ValueError(f"its ops cannot be expressed in opset {opset}, but can in {made}")
    for node in converted.model.graph.all_nodes():
        if module := _module_of(node):
            node.name = f"{module}/{node.name}"
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    for value in converted.model.graph.initializers.values():
        _zero_negligible(value)
    return converted


def _module_of(node: Any) -> str:
    """Return the innermost module that a node came from. Its scopes run from `FlatModel` down to the op.

    A layer with its BatchNorm folded in has the norm's scopes, and is known by its weight.
    """
    weight = node.inputs[1].name if node.op_type in ("Conv", "ConvTranspose", "Gemm") else ""
    if "FuseBatchNorm" in str(node.metadata_props) and weight.endswith(".weight"):
        return weight.removesuffix(".weight").removeprefix("model").removeprefix(".")
    scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
    return scopes[-2].removeprefix("model").removeprefix(".") if len(scopes) > 1 else ""


def _zero_negligible(value: Any) -> None:
    """Zero the negligible weights that folding a silenced channel's BatchNorm leaves."""
    if value.dtype == ir.DataType.FLOAT and len(value.shape):
        array = value.const_value.numpy()
        tiny = (abs(array) < NEGLIGIBLE) & (array != 0)
        if tiny.any():
            value.const_value = ir.tensor(array * ~tiny, name=value.name)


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


def add_guards(graph: Any, guards: Guards, names: Sequence[str]) -> None:
    """Have the file fail at sizes for which it is not right: every output waits for a test of the free axes.

    ONNX has no assertion. Each test reshapes a single 1 to two values if it fails, which no runtime can do,
    in a node that is named after the condition. Each output is then expanded by the ones, which changes
    nothing. A Reshape there would not do: ONNX Runtime merges it with one before it, and drops the tests.
    """
    for (index, axis), length in guards.lengths.items():
        if length.is_number:
            shape = graph.inputs[index].shape.copy()
            shape[axis] = int(length)
            graph.inputs[index].shape = shape
    checks, axes = guards.checks()
    if not checks:
        return
    build = _Builder(graph)
    for symbol, (index, axis) in axes.items():
        shape = build.node("Shape", graph.inputs[index])
        build.values[symbol] = build.node("Gather", shape, build.constant([axis]))
    ones = []
    for check, text in zip(checks, guards.texts(names), strict=True):
        count = build.node("Where", build.value(check), build.constant([1]), build.constant([2]))
        ones.append(build.node("Reshape", build.constant([1]), count, name=f"The input must have {text}"))
    one = reduce(lambda a, b: build.node("Mul", a, b), ones)
    for position, output in enumerate(list(graph.outputs)):
        guarded = build.node("Expand", output, one)
        if not len(output.shape):
            guarded = build.node("Squeeze", guarded, build.constant([0]))
        name, output.name = output.name, f"{output.name}.unguarded"
        guarded.name, guarded.type, guarded.shape = name, output.type, output.shape
        graph.outputs[position] = guarded


class _Builder:
    """Turns formulas into nodes at the end of a graph. Every value is a vector of one number."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.count = graph, 0
        self.values: dict[sympy.Basic, ir.Value] = {}

    def node(self, op: str, *inputs: ir.Value, name: str = "", **attributes: Any) -> ir.Value:
        self.count += 1
        node = ir.node(op, inputs, attributes, name=name or f"guard:{self.count}")
        node.outputs[0].name = f"guard:{self.count}:value"
        self.graph.append(node)
        return node.outputs[0]

    def constant(self, numbers: list[Any], dtype: ir.DataType = _LONG) -> ir.Value:
        return self.node("Constant", value=ir.tensor(numbers, dtype))

    def value(self, formula: sympy.Basic) -> ir.Value:
        """Compute a formula: as int64 if it is whole, as bool if it is a condition, or else as float64."""
        if formula not in self.values:
            self.values[formula] = self._build(formula)
        return self.values[formula]

    def _real(self, formula: sympy.Basic) -> ir.Value:
        return self.node("Cast", self.value(formula), to=_DOUBLE)

    def _alike(self, formulas: Sequence[sympy.Basic]) -> list[ir.Value]:
        whole = all(not isinstance(formula, sympy.Expr) or formula.is_integer for formula in formulas)
        return [self.value(formula) if whole else self._real(formula) for formula in formulas]

    def _build(self, formula: Any) -> ir.Value:
        kind, args = type(formula).__name__, formula.args
        if formula.is_Integer:
            return self.constant([int(formula)])
        if formula.is_Number:
            return self.constant([float(formula)], _DOUBLE)
        if formula.is_Relational:
            if formula.rel_op == "!=":
                return self.node("Not", self.node("Equal", *self._alike(args)))
            return self.node(_RELATIONS[formula.rel_op], *self._alike(args))
        if kind in _FOLDED:
            return reduce(lambda a, b: self.node(kind, a, b), self._alike(args))
        if kind in ("Not", "Abs"):
            return self.node(kind, self.value(args[0]))
        if kind in ("Mod", "PythonMod", "FloorDiv", "CleanDiv") and all(arg.is_integer for arg in args):
            return self._divided(*args, remainder=kind.endswith("Mod"))
        if kind in ("Pow", "PowByNatural") and formula.is_integer:
            return self.node("Pow", *map(self.value, args))
        if kind in _REAL:
            return self.node(_REAL[kind], *map(self._real, args))
        if kind in _ROUNDED:
            return self.node("Cast", self.node(_ROUNDED[kind], self._real(args[0])), to=_LONG)
        if kind in ("TruncToInt", "ToFloat"):
            return self.node("Cast", self.value(args[0]), to=_LONG if kind == "TruncToInt" else _DOUBLE)
        raise NotImplementedError(f"ONNX cannot test a size for {formula}")

    def _divided(self, dividend: Any, divisor: Any, *, remainder: bool) -> ir.Value:
        """Divide as Python does. Where the divisor is zero another test fails, so this must not crash."""
        top, bottom = self.value(dividend), self.value(divisor)
        if not divisor.is_Number:
            is_zero = self.node("Equal", bottom, self.constant([0]))
            bottom = self.node("Where", is_zero, self.constant([1]), bottom)
        rest = self.node("Mod", top, bottom)
        return rest if remainder else self.node("Div", self.node("Sub", top, rest), bottom)
