from thinner.nn.routers.base import *  # noqa: F403  MOVED
