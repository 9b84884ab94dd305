from thinner.training.hooks import *  # noqa: F403  MOVED
