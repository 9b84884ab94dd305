"""Structured pruning by training: methods that teach a model to do without some channels, and remove them."""

from thinner.structured import aofp, bayes, centripetal, lasso, slimming  # noqa: F401 (they register methods)
from thinner.structured.clusters import Tied
from thinner.structured.pruner import Pruner
from thinner.structured.scratch import reinitialise
from thinner.structured.sss import SSS

__all__ = ["SSS", "Pruner", "Tied", "reinitialise"]
