from thinner.pruning.evidence import *  # noqa: F403  MOVED
