"""Finding the residual blocks of a model, which it could run without, from what their ops do."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from thinner.core.ties import Ties
from thinner.graph.channels import Graph
from thinner.graph.layers import sole_reader
from thinner.graph.trace import Call, Op, Value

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
