from thinner.training.stream import *  # noqa: F403  MOVED
