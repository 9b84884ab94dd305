"""Structured pruning by training: methods that teach a model to do without some channels, and remove them."""

from thinner.structured import aofp, centripetal, lasso  # noqa: F401 (they register methods)
from thinner.structured.clusters import Tied
from thinner.structured.factors import SSS
from thinner.structured.pruner import Pruner
from thinner.structured.scratch import reinitialise

__all__ = ["SSS", "Pruner", "Tied", "reinitialise"]
