"""The table of op rules."""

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
    """Register a function as the rule for ops, named as in "relu" or "mylib::blur".

    A rule covers all overloads and the in-place form, and replaces any earlier rule for the op.

    >>> @op_rule("mylib::blur")
    ... def blur(flow):
    ...     flow.einsum("bc__->bc__")  # channels pass through; height and width cannot be cut
    """

    def enter(rule: Rule) -> Rule:
        RULES.update({name.removeprefix("aten::"): rule for text in names for name in text.split()})
        return rule

    return enter


def op_name(function: Any) -> str:
    """The name under which an op's rule stands."""
    name = schema_of(function).name.removeprefix("aten::")
    return name if name.endswith("__") or "::" in name else name.removesuffix("_")


def rule_for(function: OpOverload) -> Rule | None:
    """The rule for an op, if there is one."""
    return RULES.get(op_name(function)) or (
        RULES[POINTWISE] if torch.Tag.pointwise in function.tags else None
    )
