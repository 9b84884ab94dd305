"""Refusing a saved plan that would build far too large a model, where only the model can show that."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import TypeAlias

from torch import nn

from thinner.core.errors import ThinnerError
from thinner.graph.edits.growing import Append, Row
from thinner.graph.edits.plan import TOO_MANY, Edit, Plan
from thinner.graph.edits.primitives import FactorizeTable
from thinner.graph.edits.routing import Route

MOST_MODULES = 2**16
"""The limit on the modules that a plan adds by copying blocks."""

_Tree: TypeAlias = dict[str, "_Tree"]
"""The names of a module's children, each with its own."""


def within_limits(model: nn.Module, edits: Sequence[Edit], plan: Plan, routed: int) -> Iterator[Edit]:
    """Yield some of a plan's edits, to be applied one by one, and refuse the first that is too large.

    `routed` is the number of values that the folder holds for a router. A router may always have as many
    weights, since that of a tiny model can outweigh the model.
    """
    _check_copies(model, edits)
    room, modules = plan.most_added_weights - plan.added_weights, 0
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
