from thinner.nn.routers.gates import *  # noqa: F403  MOVED
