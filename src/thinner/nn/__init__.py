"""The modules that an edit can put into a model. A saved plan can name no others."""

from thinner.nn.bypass import Bypass
from thinner.nn.factorized import Factorized

__all__ = ["Bypass", "Factorized"]
