from thinner.graph.edits.primitives import *  # noqa: F403  MOVED
