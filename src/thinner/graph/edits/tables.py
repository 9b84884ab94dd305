# MOVED
from thinner.graph.edits.replaceable import shortenable  # noqa: F401
