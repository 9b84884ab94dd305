"""Elastic networks, whose subnets share one set of weights, and the searches among subnets."""

from thinner.elastic.autoslim import AutoSlim
from thinner.elastic.context import ElasticContext, ElasticStrategy
from thinner.elastic.fgnas import FGNAS
from thinner.elastic.ofa import OnceForAll
from thinner.elastic.samplers import Sharing, Slimmable, SubnetSampler, USNet
from thinner.elastic.subnets import extract, layout_of, recalibrate, switch
from thinner.elastic.tas import TAS

__all__ = [
    "FGNAS",
    "TAS",
    "AutoSlim",
    "ElasticContext",
    "ElasticStrategy",
    "OnceForAll",
    "Sharing",
    "Slimmable",
    "SubnetSampler",
    "USNet",
    "extract",
    "layout_of",
    "recalibrate",
    "switch",
]
