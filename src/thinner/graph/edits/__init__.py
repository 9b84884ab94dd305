"""Structural changes to a model: the plan that lists them, and the surgery that makes and proves them."""

# ruff: noqa: F401
from thinner.graph.edits.base import Factor
from thinner.graph.edits.plan import Plan, apply_edits, plan_of
from thinner.graph.edits.primitives import Factorize, SetShim, SetSize, Slice
from thinner.graph.edits.surgery import cut_safely, freeze_unsafe
