"""Residual blocks: finding those that a model could run without, by their ops, and removing them.

A removal verifies if the model then does what it would with the blocks' outputs replaced.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from thinner.core.batches import Batch
from thinner.core.outputs import outputs_on, same_outputs
from thinner.core.state import clone
from thinner.core.weights import Ties
from thinner.graph import Graph
from thinner.graph.edits.plan import apply_edits
from thinner.graph.edits.primitives import Drop
from thinner.graph.layers import sole_reader
from thinner.graph.trace import Call, Op, Value
from thinner.nn import Bypass

_MOST_SUMS = 3
"""A decoder layer with cross-attention has so many. More make a stage, whose blocks go one by one."""


@dataclass(eq=False)
class Block:
    """A module that the model could run without."""

    name: str
    passes: bool
    """Whether it holds its residual sum and would give way to its input. A bare branch gives zeros."""
    ops: range
    frozen: bool = False
    """Whether a removal with it has failed to verify."""

    def holds(self, part: "Op | str | Block") -> bool:
        """Return whether an op of the example's run, a tensor, a module or a block lies in this block."""
        if isinstance(part, Op):
            return part.index in self.ops
        return f"{part if isinstance(part, str) else part.name}.".startswith(f"{self.name}.")


def find_blocks(graph: Graph) -> list[Block]:
    """Return the blocks in the order in which they start. One may lie in another, as attention in a layer."""
    trace = graph.traces[0]
    ties = Ties(graph.model).aliases()
    found: dict[tuple[int, ...], Block] = {}
    for call in trace.calls:
        if call.module and trace.call_counts[call.module] == 1 and _keeps_form(graph, call):
            products = [op for op in trace.ops[call.start : call.stop] if graph.facts[op].macs]
            block = _as_block(graph, call, products) if products else None
            if (
                block
                and not any(map(block.holds, graph.protected))
                and all(block.holds(name) == block.holds(first) for name, first in ties.items())
            ):
                found.setdefault(tuple(op.index for op in products), block)
    return list(found.values())


def _keeps_form(graph: Graph, call: Call) -> bool:
    """Return whether the first output has the first input's shape, now and after any cut."""
    if not (call.inputs and call.outputs):
        return False
    x, y = call.inputs[0], call.outputs[0]
    return (
        x.from_input
        and x.dtype.is_floating_point
        and (x.shape, x.dtype) == (y.shape, y.dtype)
        and all(
            np.array_equal(graph.units(a), graph.units(b))
            for a, b in zip(graph.axes[x], graph.axes[y], strict=True)
        )
    )


def _as_block(graph: Graph, call: Call, products: list[Op]) -> Block | None:
    x, y, ops = call.inputs[0], call.outputs[0], range(call.start, call.stop)
    if sums := _sums_between(graph, x, y, ops):
        is_stage = isinstance(graph.model.get_submodule(call.module), nn.Sequential) and sums > 1
        return None if is_stage or sums > _MOST_SUMS else Block(call.module, True, ops)
    add = sole_reader(y)
    is_branch = add and is_sum(add) and (len(products) > 1 or x in add.inputs)
    return Block(call.module, False, ops) if is_branch else None


def _sums_between(graph: Graph, x: Value, y: Value, ops: range) -> int:
    """Count the sums on a way from x to y that crosses no product. Return 0 if there is no such way."""
    sums = {x: 0}
    for op in graph.traces[0].ops[ops.start : ops.stop]:
        if not graph.facts[op].macs and (reached := [sums[value] for value in op.inputs if value in sums]):
            sums |= dict.fromkeys(op.outputs, max(reached) + (1 if is_sum(op) else 0))
    return sums.get(y, 0)


def is_sum(op: Op) -> bool:
    """Return whether an op adds two paths from the input."""
    return op.name == "add" and len(op.inputs) == 2 and all(value.from_input for value in op.inputs)


def droppable(graph: Graph, blocks: Sequence[Block]) -> list[Block]:
    """Return the blocks whose removal verifies. A third are tried at a time, and fewer where that fails.

    With all of them gone at once, nothing would be left to miss, say, the cache that the first one fills.
    """
    if not blocks:
        return []
    outer = outermost(blocks)
    passed = [block for start in range(3) for block in _passing(graph, outer[start::3])]
    passed += droppable(graph, [block for block in blocks if block not in outer])
    return [block for block in blocks if block in passed]


def outermost(blocks: Sequence[Block]) -> list[Block]:
    """Return the blocks that lie in no other."""
    return [block for block in blocks if not any(b is not block and b.holds(block) for b in blocks)]


def drop(model: nn.Module, blocks: Sequence[Block], batches: Sequence[Batch]) -> bool:
    """Remove blocks in place, and return whether that verifies. If not, the model is unfit for use."""
    if not blocks:
        return True
    edits: dict[Block, Drop] = {}
    try:
        with ExitStack() as hooks:
            for block in blocks:
                module = model.get_submodule(block.name)
                before, after = _replacing_hooks(block, edits)
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after, with_kwargs=True))
            want = outputs_on(model, batches)
        apply_edits(model, list(edits.values()))
        return same_outputs(outputs_on(model, batches), want)
    except Exception:  # the model needs more of the block than its first output
        return False


def _passing(graph: Graph, blocks: list[Block]) -> list[Block]:
    if not blocks or drop(clone(graph.model, share_weights=True), blocks, graph.runs):
        return blocks
    half = len(blocks) // 2
    return _passing(graph, blocks[:half]) + _passing(graph, blocks[half:]) if half else []


def _replacing_hooks(block: Block, edits: dict[Block, Drop]) -> tuple[Any, Any]:
    """Return hooks that replace a block's first output and note the edit. The block still fills its cache."""
    stand_ins: list[Tensor] = []

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        stand_ins.append(Bypass(block.passes, None)(*args, **kwargs).clone())

    def after(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        length = None if isinstance(output, Tensor) else len(output)
        simple = block.passes and length is None and len(args) == 1 and not kwargs
        given = {id(value): key for key, value in (*enumerate(args), *kwargs.items()) if value is not None}
        echoes = [given.get(id(item)) for item in output[1:]] if length else []
        if earlier := edits.get(block):  # an argument may be None in some runs
            simple &= earlier.simple
            echoes = [old if new is None else new for old, new in zip(earlier.echoes, echoes, strict=True)]
        edits[block] = Drop(
            module=block.name, passes=block.passes, length=length, simple=simple, echoes=echoes
        )
        return stand_ins.pop() if length is None else (stand_ins.pop(), *output[1:])

    return before, after
