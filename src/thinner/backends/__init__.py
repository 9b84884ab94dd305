"""Where a model will be served, and how long it and its layers take there."""

from thinner.backends.base import Data, Runtime, Served
from thinner.backends.latency_cost import LatencyCost
from thinner.backends.resolve import RuntimeSpec, read_runtime
from thinner.backends.table import LatencyTable

__all__ = ["Data", "LatencyCost", "LatencyTable", "Runtime", "RuntimeSpec", "Served", "read_runtime"]
