from thinner.backends.harness import *  # noqa: F403  MOVED
