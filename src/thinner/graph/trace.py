"""The record of one run of a model: its ops, the tensors between them and the module calls around them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from thinner.core.batches import Batch
from thinner.core.torch_private import OpOverload

Source: TypeAlias = Literal["input", "parameter", "buffer", "constant", "op"]

TRANSPARENT = frozenset(
    {"alias", "clone", "contiguous", "detach", "lift_fresh", "to", "_to_copy", "type_as"}
    | {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
)
"""Ops that hand on their first argument. They come and go with strides and dtypes, so replays skip them."""


@dataclass(eq=False)
class Value:
    """A tensor as it was at one moment of a run."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    source: Source
    name: str = ""
    """A parameter's or buffer's name."""
    producer: "Op | None" = field(default=None, repr=False)
    readers: "list[Op]" = field(default_factory=list, repr=False)
    from_input: bool = False
    from_data: bool = False
    """Whether it depends on parameters or on floating-point inputs, unlike masks and positions."""
    returned: bool = False
    """Whether the model returns it, or Python reads its values."""

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(eq=False)
class Call:
    """One call of a module."""

    module: str
    index: int
    """How many calls of the same module came before."""
    parent: "Call | None" = field(repr=False)
    inputs: list[Value] = field(repr=False)
    outputs: list[Value] = field(default_factory=list, repr=False)
    start: int = 0
    stop: int = 0
    """`trace.ops[start:stop]` ran inside the call."""
    plain: bool = False
    """Whether it took only tensors, by position, and returned one tensor."""
    measures: bool = False
    """Whether its own code asked for the shape of something that comes from the input."""


class Site(NamedTuple):
    """The call of a torch function, in the model's Python code, from which an op came."""

    function: str
    rank: int
    numbers: tuple[int, ...]


@dataclass(eq=False)
class Op:
    """One ATen op, with its arguments by name and a `Value` in place of each tensor."""

    function: OpOverload
    name: str
    """The op's name without its overload or in-place mark, such as "add" or "torchvision::nms"."""
    args: dict[str, Any] = field(repr=False)
    inputs: list[Value] = field(repr=False)
    call: Call
    site: Site | None = None
    index: int = 0
    """Its place in `trace.ops`."""
    outputs: list[Value] = field(default_factory=list, repr=False)
    decision: Any = field(default=None, repr=False)
    """The result, if it holds integers or truth values that were drawn from data. Replays reuse them."""

    @property
    def module(self) -> str:
        """The innermost module that was running."""
        return self.call.module


@dataclass(eq=False)
class Trace:
    """The record of one run of a model on `batch`."""

    batch: Batch
    training: bool
    ops: list[Op] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    call_counts: Counter[str] = field(default_factory=Counter)
    """How often each module was called."""
    outputs: list[Value] = field(default_factory=list)
    tensors: dict[str, Value] = field(default_factory=dict)
    """The parameters and buffers that the run read."""
    escapes: list[tuple[str, Value, Call]] = field(default_factory=list)
    """Tensors whose values Python read, with the function that read them."""
    carried: list[tuple[Value, Value]] = field(default_factory=list)
    """Tensors that the run read from a module, each with the one that it left there for the next call."""

    @cached_property
    def steps(self) -> list[Op]:
        """The ops that a replay must meet, in order."""
        return [op for op in self.ops if op.name not in TRANSPARENT]

    @cached_property
    def constants(self) -> set[Op]:
        """The ops whose results depend on no value of an input or a parameter. Code may cache them."""
        found: set[Op] = set()
        for op in self.ops:
            if is_templated(op.name) or all(
                value.producer in found and not value.from_data
                if value.producer
                else value.source in ("buffer", "constant")
                for value in op.inputs
            ):
                found.add(op)
        for op in reversed(self.ops):  # and views that are taken only for their shape
            unused = (not value.returned and found.issuperset(value.readers) for value in op.outputs)
            if op.function.is_view and all(unused):
                found.add(op)
        return found

    def visible(self, call: Call) -> Iterator[Value]:
        """Yield every tensor that the code of this call's own `forward` could reach."""
        yield from call.inputs
        for op in self.ops[call.start : call.stop]:
            if op.call is call:
                yield from (*op.inputs, *op.outputs)
        for child in self.calls:
            if child.parent is call:
                yield from child.outputs


def is_templated(name: str) -> bool:
    """Return whether an op reads only a tensor's shape or dtype, as `new_zeros` and `ones_like` do."""
    return name.startswith("new_") or name.endswith("_like")


def storage_of(tensor: Tensor) -> object:
    """Return an object that a tensor shares with all of its views."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def flatten(nest: Any, kind: type = Tensor) -> list[Any]:
    """Return the items of one kind in an op's argument or result, which is at most a list of lists."""
    if isinstance(nest, list | tuple):
        return [item for part in nest for item in flatten(part, kind)]
    return [nest] if isinstance(nest, kind) else []
