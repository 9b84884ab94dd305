"""The limits on a saved plan, which keep a damaged or hostile one from exhausting the machine."""

import math
from collections.abc import Iterator, Sequence
from itertools import count, dropwhile
from typing import TypeAlias

from torch import nn

from thinner.core.errors import ThinnerError
from thinner.graph.edits.adaptive import Route
from thinner.graph.edits.growing import Append, Growing, Row
from thinner.graph.edits.plan import Edit, Plan
from thinner.graph.edits.primitives import MOST_WEIGHTS, Compile, Factorize, FactorizeTable, NewHead

MOST_EDITS, MOST_DEPTH, MOST_GROWTH = 100_000, 64, 32
"""Limits on a saved plan: its edits, the depth of the modules that it replaces, new weights per old one."""
TOO_MANY = f"the new layers hold over {MOST_GROWTH} times the original's weights"
MOST_MODULES = 2**16
"""The limit on the modules that a plan adds by copying blocks."""

_Tree: TypeAlias = dict[str, "_Tree"]
"""The names of a module's children, each with its own."""


def check_limits(plan: Plan) -> None:
    """Raise a ValueError for a plan that no real use needs, and that could exhaust a machine."""
    check_edit_count(len(plan.edits))
    nesting = [edit for edit in plan.edits if isinstance(edit, Factorize | FactorizeTable | Growing)]
    names = (
        edit.weight if isinstance(edit, FactorizeTable) else getattr(edit, "module", "") for edit in nesting
    )
    if any(name.count(".") >= MOST_DEPTH for name in names):
        raise ValueError(f"modules are nested more than {MOST_DEPTH} deep")
    heads = sum(edit.layer.size for edit in plan.edits if isinstance(edit, NewHead))
    if heads > MOST_WEIGHTS:
        raise ValueError(f"the heads hold over {MOST_WEIGHTS:,} weights")
    routed = list(dropwhile(lambda edit: not isinstance(edit, Route), plan.edits))
    if any(isinstance(edit, Route | Append) for edit in routed[1:]):  # either would copy the router
        raise ValueError("a router is followed by another, or by a new block")
    if _room_left(plan) < (heads if routed else 0):  # a cascade would copy the heads
        raise ValueError(TOO_MANY)


def check_edit_count(count: int) -> None:
    """Raise a ValueError if a plan cannot have so many edits."""
    if count > MOST_EDITS:
        raise ValueError(f"there are {count:,} edits, and the limit is {MOST_EDITS:,}")


def _room_left(plan: Plan) -> int:
    """Return how many more weights the new layers may hold than the edits state that they add."""
    factors = [factor for edit in plan.edits if isinstance(edit, Factorize) for factor in edit.factors]
    others = [edit for edit in plan.edits if isinstance(edit, Growing | Compile)]
    added = sum(factor.size for factor in factors) + sum(edit.size for edit in others)
    return MOST_GROWTH * sum(map(math.prod, plan.original.values())) - added


def within_limits(model: nn.Module, edits: Sequence[Edit], plan: Plan, routed: int) -> Iterator[Edit]:
    """Yield some of a plan's edits, to be applied one by one, and refuse the first that is too large.

    `routed` is the number of values that the folder holds for a router. A router may always have as many
    weights, since that of a tiny model can outweigh the model.
    """
    _check_copies(model, edits)
    room, modules = _room_left(plan), 0
    for edit in edits:
        if isinstance(edit, FactorizeTable):
            room -= 2 * edit.rank * model.get_parameter(edit.weight).shape[-1]
        elif isinstance(edit, Route):
            room -= max(0, edit.size_in(model) - routed)
        elif isinstance(edit, Append) and isinstance(edit.block, str):
            modules += len(list(model.get_submodule(edit.module).get_submodule(edit.block).modules()))
        if room < 0:
            raise ThinnerError(TOO_MANY)
        _check_modules(modules)
        yield edit


def _check_copies(model: nn.Module, edits: Sequence[Edit]) -> None:
    """Replay the copies of blocks on names alone, which is a hundred times quicker than on modules."""
    appends = [edit for edit in edits if isinstance(edit, Append)]
    root: _Tree = {}
    added = 0

    def at(name: str) -> _Tree:
        tree = root
        for key in filter(None, name.split(".")):
            tree = tree.setdefault(key, {})
        return tree

    def copied(tree: _Tree) -> _Tree:
        nonlocal added
        added += 1
        _check_modules(added)
        return {key: copied(child) for key, child in tree.items()}

    for name, _ in model.named_modules() if appends else ():
        at(name)
    for edit in appends:
        holder, block = at(edit.module), edit.block
        if isinstance(block, Row):
            new = copied({str(index): {} for index in range(len(block.layers))})
        else:
            new = copied(holder.get(block, {}))
        holder[next(str(index) for index in count(len(holder)) if str(index) not in holder)] = new


def _check_modules(added: int) -> None:
    if added > MOST_MODULES:
        raise ThinnerError(f"the plan adds over {MOST_MODULES:,} modules")
