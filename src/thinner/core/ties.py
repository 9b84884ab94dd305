from thinner.core.weights import *  # noqa: F403  MOVED
