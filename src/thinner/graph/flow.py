"""Op rules: the vocabulary in which one says how channels cross its op, and the table that holds them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from string import ascii_letters
from typing import Any, NamedTuple, TypeAlias

import torch

from thinner.core.torch_private import OpOverload, schema_of
from thinner.graph.labels import Axis, Labels, Reason
from thinner.graph.trace import Op, Value


class Sink(NamedTuple):
    """An axis that an op reduces."""

    value: Value
    dim: int
    statistic: bool
    """True for a mean, a norm or the like, where an absent channel is not the same as a zero."""


@dataclass
class Facts:
    """What a rule found out about one op, besides which axes it ties."""

    sinks: list[Sink] = field(default_factory=list)
    sources: list[tuple[Value, int]] = field(default_factory=list)
    """The axes of weights from which the op makes new channels."""
    sizes: dict[str, Any] = field(default_factory=dict)
    """Arguments that state lengths, as described in `Flow.sized`."""
    macs: list[tuple[int, Sequence[Axis]]] = field(default_factory=list)
    """Terms to add up, each a factor times the product of the lengths of some axes."""


class Flow:
    """One op, as its rule sees it.

    An axis is an array with a label for each position. A rule reads its inputs' axes, ties or freezes
    them, and emits the axes of its outputs. For most ops, one call of `einsum` says it all.
    """

    def __init__(self, op: Op, labels: Labels, axes: dict[Value, list[Axis]]) -> None:
        self.op, self.labels, self.facts = op, labels, Facts()
        self._axes = axes

    def __getitem__(self, name: str) -> Any:
        """Return the op's argument of this name, or None if it has none."""
        return self.op.args.get(name)

    @property
    def x(self) -> Value:
        """The first tensor argument."""
        return self.op.inputs[0]

    @property
    def out(self) -> Value:
        """The first output."""
        return self.op.outputs[0]

    def axes(self, value: Value | None = None) -> list[Axis]:
        """Return the axes of an input, by default the first."""
        return list(self._axes[value or self.x])

    def dims(self, *names: str) -> list[int]:
        """Return the dimensions of the first input that these arguments name, or all if they name none."""
        given = [self[name] for name in names if self[name] is not None]
        listed = [dim for dims in given for dim in (dims if isinstance(dims, list) else [dims])]
        return [dim % self.x.ndim for dim in listed] if listed and self.x.ndim else list(range(self.x.ndim))

    def emit(self, axes: Sequence[Axis | None], to: Iterable[Value] | None = None) -> None:
        """Give the outputs, or those in `to`, their axes. None stands for an axis that cannot be cut."""
        for value in self.op.outputs if to is None else to:
            self._axes[value] = [
                self.fixed(size) if axis is None else axis
                for axis, size in zip(axes, value.shape, strict=True)
            ]
            assert tuple(map(len, self._axes[value])) == value.shape, "the rule emitted the wrong shape"
            self.freeze(*(axis for axis in self._axes[value] if len(axis) == 1), why="it is used on its own")

    def tie(self, first: Axis, *others: Axis) -> None:
        """Make axes of one length lose the same positions."""
        for other in others:
            self.labels.tie(first, other)

    def freeze(self, *axes: Axis, why: str = "") -> None:
        """Keep these axes whole."""
        self.labels.freeze(axes, self.reason(why))

    def freeze_inputs(self, why: str = "") -> None:
        """Keep every axis of every input whole."""
        self.freeze(*(axis for value in self.op.inputs for axis in self.axes(value)), why=why)

    def fixed(self, size: int) -> Axis:
        """Return a new axis that cannot be cut."""
        return self.labels.fixed(size, self.reason())

    def reason(self, why: str = "") -> Reason:
        """Return a reason that blames this op."""
        return Reason(why or "the op depends on positions along this axis", self.op.name, self.op.module)

    def reduces(self, value: Value, *dims: int, statistic: bool = False) -> None:
        """Say that the op sums over these axes, or takes a statistic over them."""
        self.facts.sinks += [Sink(value, dim % value.ndim, statistic) for dim in dims]

    def sized(self, name: str, lengths: Axis | Sequence[Axis | None] | None) -> None:
        """Say that an argument is the length of an axis, or a list of such lengths.

        None in a list marks an item that stays as it is. None alone lets the argument take any value.
        """
        self.facts.sizes[name] = lengths

    def costs(self, *axes: Axis, times: int = 1) -> None:
        """Count the product of these lengths as multiply-accumulates."""
        self.facts.macs.append((times, axes))

    def broadcast(self, *operands: Sequence[Axis]) -> list[Axis]:
        """Tie lists of axes as broadcasting aligns them, and return the axes of the result."""
        found = self._align((axes, range(-len(axes), 0)) for axes in operands)
        return [found[key] for key in range(-len(found), 0)]

    def einsum(self, equation: str, *operands: Value) -> None:
        """Describe the op as `torch.einsum` would, as in "bc__,c->bc__".

        Axes with one letter are tied, a letter that the output lacks is summed over, "..." broadcasts,
        and "_" is an axis that cannot be cut. The operands default to the op's tensor arguments.
        """
        operands = operands or tuple(self.op.inputs)
        left, right = equation.replace(" ", "").split("->")
        keys = [_keys(term, value.ndim) for term, value in zip(left.split(","), operands, strict=True)]
        out = _keys(right, self.out.ndim)
        found = self._align((self.axes(value), row) for value, row in zip(operands, keys, strict=True))
        self.emit([found.get(key) for key in out])
        if summed := found.keys() - set(out):
            self._contract(operands, keys, summed)
            self.costs(*found.values(), times=1 if len(operands) > 1 else 0)

    def _contract(self, operands: Sequence[Value], keys: list[list[Hashable]], summed: set[Hashable]) -> None:
        for value, row in zip(operands, keys, strict=True):
            for dim, key in enumerate(row):
                if key in summed:
                    self.reduces(value, dim)
                elif all(key in other for other in keys):
                    self.labels.heads.append(self.axes(value)[dim])
                elif not value.from_input:
                    self.facts.sources.append((value, dim))

    def _align(self, operands: Iterable[tuple[Sequence[Axis], Iterable[Hashable]]]) -> dict[Hashable, Axis]:
        found: dict[Hashable, Axis] = {}
        for axes, keys in operands:
            for axis, key in zip(axes, keys, strict=True):
                if key == "_":
                    self.freeze(axis)
                elif key in found and len(found[key]) == len(axis):
                    self.tie(found[key], axis)
                elif key not in found or len(found[key]) == 1:
                    found[key] = axis
        return found


def _keys(term: str, rank: int) -> list[Hashable]:
    """Return a key for each axis: its letter or, under "...", its place from the right."""
    before, dots, after = term.partition("...")
    assert set(before + after) <= set(ascii_letters + "_"), f"{term!r} is not an einsum term"
    return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]


Rule: TypeAlias = Callable[[Flow], None]

RULES: dict[str, Rule] = {}
POINTWISE = "<pointwise>"
"""The key of the rule for every op that torch tags as pointwise."""


def op_rule(*names: str) -> Callable[[Rule], Rule]:
    """Register a function as the rule that says how channels cross some ops.

    A rule covers all overloads and the in-place form, and replaces any earlier rule for the op.

    Args:
        names: The ops, named as in "relu" or "mylib::blur".

    >>> @op_rule("mylib::blur")
    ... def blur(flow):
    ...     flow.einsum("bc__->bc__")  # channels pass through; height and width cannot be cut
    """

    def enter(rule: Rule) -> Rule:
        RULES.update({name.removeprefix("aten::"): rule for text in names for name in text.split()})
        return rule

    return enter


def einsum_rule(names: str, equation: str) -> None:
    """Register the rule for ops that one equation describes, as in `Flow.einsum`."""
    op_rule(names)(lambda flow: flow.einsum(equation))


def op_name(function: Any) -> str:
    """Return the name under which an op's rule stands."""
    name = schema_of(function).name.removeprefix("aten::")
    return name if name.endswith("__") or "::" in name else name.removesuffix("_")


def rule_for(function: OpOverload) -> Rule | None:
    """Return the rule for an op, if there is one."""
    default = RULES[POINTWISE] if torch.Tag.pointwise in function.tags else None
    return RULES.get(op_name(function), default)
