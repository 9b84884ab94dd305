from thinner.nn.routers.exits import *  # noqa: F403  MOVED
