from thinner.graph.flow import *  # noqa: F403  MOVED
