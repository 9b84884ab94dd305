from thinner.graph.costs import *  # noqa: F403  MOVED
