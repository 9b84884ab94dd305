from thinner.graph.edits.adaptive import *  # noqa: F403  MOVED
