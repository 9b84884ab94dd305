# MOVED
from thinner.graph.layers import Table, find_tables  # noqa: F401
