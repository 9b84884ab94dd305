"""The modules that an edit can put into a model. A saved plan can name no others."""

from thinner.nn.bypass import Bypass
from thinner.nn.factorized import Factorized
from thinner.nn.paths import Branches, Residual
from thinner.nn.rescale import Rescale
from thinner.nn.shim import Rewrite, Shim
from thinner.nn.sparse import Compiled
from thinner.nn.switch import Follower, Layout, Subnet, Switch

__all__ = [
    "Branches",
    "Bypass",
    "Compiled",
    "Factorized",
    "Follower",
    "Layout",
    "Rescale",
    "Residual",
    "Rewrite",
    "Shim",
    "Subnet",
    "Switch",
]
