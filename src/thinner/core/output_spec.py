from thinner.core.outputs import *  # noqa: F403  MOVED
