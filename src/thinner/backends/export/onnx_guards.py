"""Writing guards into an ONNX graph, so that the file fails at sizes for which it is not right."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import onnx_ir as ir
import sympy

from thinner.backends.export.guards import Guards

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


def add_guards(graph: Any, guards: Guards, names: Sequence[str]) -> None:
    """Fix the fixed axes, and have every output wait for a test of the free ones.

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
        if formula.is_Number:
            return (
                self.constant([int(formula)])
                if formula.is_Integer
                else self.constant([float(formula)], _DOUBLE)
            )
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
