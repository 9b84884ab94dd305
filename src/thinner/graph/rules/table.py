"""The table that holds a rule for each op, and `op_rule`, by which users add their own."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from thinner.core.torch_private import OpOverload, schema_of
from thinner.graph.flow import Flow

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


def op_name(function: Any) -> str:
    """Return the name under which an op's rule stands."""
    name = schema_of(function).name.removeprefix("aten::")
    return name if name.endswith("__") or "::" in name else name.removesuffix("_")


def rule_for(function: OpOverload) -> Rule | None:
    """Return the rule for an op, if there is one."""
    default = RULES[POINTWISE] if torch.Tag.pointwise in function.tags else None
    return RULES.get(op_name(function), default)
