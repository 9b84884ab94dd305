# MOVED
from thinner.graph.edits.folding import fold_parametrizations  # noqa: F401
