# MOVED
from thinner.graph.runs import untraced_paths  # noqa: F401
