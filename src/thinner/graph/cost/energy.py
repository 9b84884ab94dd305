# MOVED
from thinner.graph.cost.budgets import ACCESS, Energy  # noqa: F401
