"""The rules that say how channels cross each op. An op without one freezes every axis that it touches."""

from thinner.graph.rules import elements, indexing, norms, products, recurrent, shapes, spatial  # noqa: F401
from thinner.graph.rules.table import op_name, op_rule, rule_for

__all__ = ["op_name", "op_rule", "rule_for"]
