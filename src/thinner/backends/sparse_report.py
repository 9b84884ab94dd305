from thinner.backends.sparse import *  # noqa: F403  MOVED
