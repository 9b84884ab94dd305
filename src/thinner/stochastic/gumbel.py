from thinner.stochastic.variables import *  # noqa: F403  MOVED
