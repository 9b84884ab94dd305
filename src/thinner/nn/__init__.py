"""The modules that an edit can put into a model. A saved plan can name no others."""

from thinner.nn.bypass import Bypass
from thinner.nn.factorized import Factorized

__all__ = ["Bypass", "Factorized"]

# MOVED BELOW
from thinner.nn.rescale import Rescale  # noqa: F401
from thinner.nn.shim import Shim  # noqa: F401
from thinner.nn.sparse import Compiled  # noqa: F401
from thinner.nn.switch import Follower, Layout, Subnet, Switch  # noqa: F401
