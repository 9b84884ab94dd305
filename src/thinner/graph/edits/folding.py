from thinner.graph.edits.substitutions import *  # noqa: F403  MOVED
