# MOVED
from thinner.graph.edits.primitives import MOST_OUTPUTS, NewHead  # noqa: F401
