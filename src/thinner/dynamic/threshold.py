from thinner.dynamic.tradeoff import *  # noqa: F403  MOVED
