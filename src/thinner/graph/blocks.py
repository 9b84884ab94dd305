from thinner.graph.edits.blocks import *  # noqa: F403  MOVED
