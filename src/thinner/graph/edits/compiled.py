# MOVED
from thinner.graph.edits.primitives import Compile  # noqa: F401
