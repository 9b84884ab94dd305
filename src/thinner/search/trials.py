from thinner.search.searcher import *  # noqa: F403  MOVED
