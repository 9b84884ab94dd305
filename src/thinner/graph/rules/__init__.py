"""The rules that say how channels cross each op. An op without one freezes every axis that it touches."""

# ruff: noqa: F401
from thinner.graph.flow import op_name, op_rule, rule_for
from thinner.graph.rules import elements, products, shapes, spatial
