"""The axes of the inputs to leave free, and the guards on their sizes within which a trace is right."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import filterfalse, islice
from pathlib import Path
from types import CodeType
from typing import Any, TypeAlias

import sympy
import torch
from sympy import Symbol
from torch import Tensor
from torch.export import ExportedProgram

from thinner.core.errors import ThinnerError, suggest
from thinner.core.torch_private import Mod, PythonMod, PythonPrinter, ValueRanges, bound_sympy, int_oo

Axis: TypeAlias = tuple[int, int]
"""The position of an input, and one of its axes."""
Axes: TypeAlias = frozenset[Axis]
StatedAxes: TypeAlias = Sequence[int] | Mapping[str, Sequence[int]] | None
"""Axes of every input that has them, or of each input by name."""
Sizes: TypeAlias = dict[Symbol, int]
Shapes: TypeAlias = Sequence[Sequence[int]]

_REACH = 1024
"""A search tries every length up to this, and as many on either side of the length that it starts from."""


@dataclass(frozen=True)
class AxisChoices:
    """The axes that must be free, and the sets of further ones to try, in order."""

    required: Axes
    optional: list[Axes]
    ones: Axes
    """The axes of length 1, which are traced with a length of 2 if they are free."""

    @classmethod
    def of(
        cls, inputs: Mapping[str, Tensor], free: StatedAxes, fixed: StatedAxes, *, batched: bool
    ) -> "AxisChoices":
        """Read the user's options. An axis of length 1 is free only if it is stated or is the batch's."""
        required, barred = _read_axes("free_axes", free, inputs), _read_axes("fixed_axes", fixed, inputs)
        if both := required & barred:
            raise ThinnerError(f"{describe(both, list(inputs))} is both free and fixed. State it once.")
        tensors = list(inputs.values())
        lengths = {(i, axis): n for i, tensor in enumerate(tensors) for axis, n in enumerate(tensor.shape)}
        rows = next(iter(lengths.values()), None)
        batch = {(i, axis) for (i, axis), n in lengths.items() if batched and axis == 0 and n == rows}
        others = {axis for axis, n in lengths.items() if n > 1} - batch
        tokens = {(i, axis) for i, axis in others if not tensors[i].is_floating_point()}
        levels = [batch | others, batch | tokens, batch, others, set()]
        ones = frozenset(axis for axis, n in lengths.items() if n == 1)
        return cls(required, [frozenset(level - barred - required) for level in levels], ones)

    def next(self, tried: Collection[Axes], fixed_by_code: Axes) -> Axes | None:
        """Return the next set that has not been tried, less the axes that the model's code fixes."""
        spent = {axes - (fixed_by_code - self.ones) for axes in tried}
        candidates = (axes - fixed_by_code for axes in self.optional)
        return next((axes for axes in candidates if axes not in spent), None)


def _read_axes(option: str, stated: StatedAxes, inputs: Mapping[str, Tensor]) -> Axes:
    if stated is None:
        return frozenset()
    groups: list[tuple[list[str], Any]] = [(list(inputs), stated)]
    if isinstance(stated, Mapping):
        groups = [([name], axes) for name, axes in stated.items()]
    found = set()
    for names, axes in groups:
        if names[0] not in inputs:
            raise ThinnerError(f"{option} names no input: {names[0]!r}.{suggest(str(names[0]), inputs)}")
        if not isinstance(axes, list | tuple | range) or any(type(axis) is not int for axis in axes):
            raise ThinnerError(
                f"{option} is a list of axes, such as [2, 3], or such a list for each input, such as "
                f"{{{names[0]!r}: [0]}}; got {stated!r}."
            )
        for axis in axes:
            owners = [name for name in names if -inputs[name].ndim <= axis < inputs[name].ndim]
            if not owners:
                shapes = ", ".join(f"{name} is {list(inputs[name].shape)}" for name in names)
                raise ThinnerError(f"{option} names axis {axis}, but {shapes}. Axes count from 0.")
            found |= {(list(inputs).index(name), axis % inputs[name].ndim) for name in owners}
    return frozenset(found)


def describe(axes: Collection[Axis], names: Sequence[str]) -> str:
    """Name axes as a user would write their lengths, such as x.shape[0]."""
    return ", ".join(f"{names[index]}.shape[{axis}]" for index, axis in sorted(axes))


@dataclass(frozen=True)
class Guards:
    """The inputs' shapes in terms of symbols, and the conditions on those.

    A `doubtful` condition may be an artefact of tracing. The tracer takes no length for 1, and torch's ops
    ask about sizes to choose a memory layout or to clip a slice, even one whose result is never used.
    """

    lengths: dict[Axis, sympy.Expr]
    ranks: list[int]
    conditions: list[sympy.Basic]
    doubtful: list[sympy.Basic]

    @classmethod
    def read(cls, program: ExportedProgram) -> "Guards":
        """Collect all that torch has assumed so far, in tracing the program and in converting it."""
        fed = program.graph_signature.user_inputs
        shapes = [node.meta["val"].shape for node in program.graph.nodes if node.name in fed]
        sizes = {(i, axis): size for i, shape in enumerate(shapes) for axis, size in enumerate(shape)}
        lengths = {
            axis: size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
            for axis, size in sizes.items()
        }
        guards = cls(lengths, [len(shape) for shape in shapes], [], [])
        symbols = guards.symbols
        if any(length.free_symbols - symbols.keys() for length in lengths.values()):
            raise NotImplementedError("an axis is tied to a length that no input has")
        if not symbols:
            return guards
        assumed = {sympy.Ne(symbol, 1): True for symbol in symbols}
        for condition, by_torch in _assumptions(sizes[next(iter(symbols.values()))].node.shape_env):
            if condition.free_symbols and condition.free_symbols <= symbols.keys():
                periodic = condition.has(Mod, PythonMod)
                doubtful = not periodic and (by_torch or _is_about_one(condition))
                assumed[condition] = doubtful and assumed.get(condition, True)
        return replace(
            guards,
            conditions=[condition for condition, doubtful in assumed.items() if not doubtful],
            doubtful=[condition for condition, doubtful in assumed.items() if doubtful],
        )

    @property
    def symbols(self) -> dict[Symbol, Axis]:
        """Each symbol, with the first axis that has it for its length."""
        found: dict[Symbol, Axis] = {}
        for axis, length in self.lengths.items():
            if length.is_Symbol:
                found.setdefault(length, axis)
        return found

    @property
    def free(self) -> Axes:
        """The axes that take more than one length."""
        return frozenset(axis for axis, length in self.lengths.items() if not length.is_number)

    def sizes_of(self, shapes: Shapes) -> Sizes:
        """Return the symbols' values for inputs of these shapes."""
        return {symbol: shapes[index][axis] for symbol, (index, axis) in self.symbols.items()}

    def shapes_at(self, sizes: Sizes) -> list[list[int]]:
        """Return the inputs' shapes for these values of the symbols."""
        return [
            [evaluate(self.lengths[index, axis], sizes) for axis in range(rank)]
            for index, rank in enumerate(self.ranks)
        ]

    def hold(self, sizes: Sizes) -> bool:
        """Return whether the conditions that are not doubtful hold."""
        return all(evaluate(condition, sizes) for condition in self.conditions)

    def admit(self, shapes: Shapes) -> bool:
        """Return whether a file with these guards takes inputs of these shapes."""
        if [len(shape) for shape in shapes] != self.ranks:
            return False
        sizes = self.sizes_of(shapes)
        return self.hold(sizes) and self.shapes_at(sizes) == [list(shape) for shape in shapes]

    def near(self, sizes: Sizes, symbol: Symbol, target: int) -> Iterator[Sizes]:
        """Yield the sizes with other lengths for one symbol, those closest to `target` first.

        Each length comes alone, and then with the same change to symbols that a condition ties to this one.
        """
        tied = {other for c in self.conditions if symbol in c.free_symbols for other in c.free_symbols}
        others = [other for other in sizes if other in tied - {symbol}]
        groups = dict.fromkeys([(), *((other,) for other in others), tuple(others)])
        lengths = {*range(1, _REACH + 1), *range(max(1, target - _REACH), target + _REACH)}
        most = max(2 * sizes[symbol], _REACH)
        for length in sorted(lengths, key=lambda length: (abs(length - target), length)):
            for group in groups:
                moved = {each: sizes[each] + length - sizes[symbol] for each in (symbol, *group)}
                if length <= most and min(moved.values()) > 0:
                    yield sizes | moved

    def just_outside(self, sizes: Sizes) -> list[Sizes]:
        """Return, for each symbol, the nearest sizes that are refused, if there are any within reach."""
        options = (self.near(sizes, symbol, length) for symbol, length in sizes.items())
        return [new for near in options for new in islice(filterfalse(self.hold, near), 1)]

    def fixing(self, sizes: Sizes) -> "Guards":
        """Return the guards with some symbols fixed at these values."""
        numbers = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
        conditions = (condition.xreplace(numbers) for condition in self.conditions)
        return replace(
            self,
            lengths={axis: length.xreplace(numbers) for axis, length in self.lengths.items()},
            conditions=[condition for condition in conditions if condition.free_symbols],
        )

    def simplified(self, sizes: Sizes) -> "Guards":
        """Replace all that a lower bound on a symbol implies by that bound. `sizes` must be admitted."""
        least = {symbol: _least(symbol, size, self.conditions) for symbol, size in sizes.items()}
        ranges = {symbol: ValueRanges(length, int_oo) for symbol, length in least.items()}
        rest = [c.canonical if c.is_Relational else c for c in self.conditions if not _follows(c, ranges)]
        bounds = [sympy.Ge(symbol, n) for symbol, n in least.items() if n > _least(symbol, n, rest)]
        return replace(self, conditions=list(dict.fromkeys(bounds + rest)))

    def checks(self) -> tuple[list[sympy.Basic], dict[Symbol, Axis]]:
        """Return what a file must test as it runs, ties between axes included, and each symbol's axis."""
        axes, ties = self.symbols, []
        for axis in sorted(self.free - set(axes.values())):
            own = sympy.Dummy(integer=True)
            axes[own] = axis
            ties.append(sympy.Eq(own, self.lengths[axis], evaluate=False))
        return ties + self.conditions, axes

    def texts(self, names: Sequence[str]) -> list[str]:
        """Return the checks as Python expressions, in which the inputs have these names."""
        checks, axes = self.checks()
        printer = _Printer({symbol: describe([axis], names) for symbol, axis in axes.items()})
        return [printer.doprint(check) for check in checks]


def evaluate(formula: sympy.Basic, sizes: Sizes) -> Any:
    """Return the value of a length or a condition. A condition that divides by zero is false."""
    try:
        return eval(_compiled(formula), {"math": math, "torch": torch}, {s.name: n for s, n in sizes.items()})
    except (ZeroDivisionError, ValueError):
        return False


@cache
def _compiled(formula: sympy.Basic) -> CodeType:
    return compile(PythonPrinter().doprint(formula), "<guard>", "eval")


class _Printer(PythonPrinter):
    def __init__(self, names: Mapping[Symbol, str]) -> None:
        super().__init__()
        self.names = names

    def _print_Symbol(self, symbol: Symbol) -> str:
        return self.names[symbol]

    _print_Dummy = _print_Symbol


def _assumptions(environment: Any) -> Iterable[tuple[sympy.Basic, bool]]:
    """Yield each condition that the tracer recorded, and whether it arose in torch's code."""
    home = Path(torch.__file__).parent
    found = [
        (guard.expr, Path(getattr(guard.sloc.framework_loc, "filename", "")).is_relative_to(home))
        for guard in environment.guards
    ]
    found += [
        (check.expr, False) for checks in environment.deferred_runtime_asserts.values() for check in checks
    ]
    for condition, by_torch in found:
        for part in sympy.And.make_args(environment.replace(condition)):
            yield _plain(part), by_torch


def _plain(condition: sympy.Basic) -> sympy.Basic:
    """A reshape asks whether b is 1 as `a % (a * b) != 0`, `a != a * b` or `a < a * b`. Ask it plainly."""
    if isinstance(condition, sympy.Lt | sympy.Gt):
        factor = _factor(condition.lts, condition.gts)
        return condition if factor is None else sympy.Gt(factor, 1)
    if not isinstance(condition, sympy.Ne):
        return condition
    if isinstance(condition.lhs, Mod | PythonMod) and condition.rhs == 0:
        factor = _factor(*condition.lhs.args)
    else:
        factor = _factor(*condition.args) or _factor(*reversed(condition.args))
    return condition if factor is None else sympy.Ne(factor, 1)


def _factor(part: sympy.Expr, whole: sympy.Expr) -> sympy.Expr | None:
    """Return the other factors of a product that has `part` among its own."""
    ratio = whole / part
    is_factor = set(sympy.Mul.make_args(ratio)) <= set(sympy.Mul.make_args(whole))
    return ratio if is_factor and ratio.is_integer and ratio.free_symbols else None


def _is_about_one(condition: sympy.Basic) -> bool:
    """Return whether a condition only tells a length of 1 from longer ones."""
    return isinstance(condition, sympy.Eq | sympy.Ne | sympy.Gt | sympy.Le) and condition.rhs == 1


def _least(symbol: Symbol, most: int, conditions: Sequence[sympy.Basic]) -> int:
    """Return the shortest length that the conditions on this symbol alone allow, up to `most`."""
    own = [condition for condition in conditions if condition.free_symbols == {symbol}]
    return next((n for n in range(1, most) if all(evaluate(c, {symbol: n}) for c in own)), most)


def _follows(condition: sympy.Basic, ranges: dict[Symbol, Any]) -> bool:
    try:
        return bound_sympy(condition, ranges).lower is sympy.true
    except Exception:  # Not every function has bounds. The condition then stays.
        return False
