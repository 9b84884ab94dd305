# MOVED
from thinner.graph.features import Link, find_links  # noqa: F401
