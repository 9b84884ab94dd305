"""Elastic networks, whose subnets share one set of weights, and the searches among subnets."""

# ruff: noqa: F401
from thinner.elastic.autoslim import AutoSlim
from thinner.elastic.fgnas import FGNAS
from thinner.elastic.ofa import OnceForAll
from thinner.elastic.samplers import Sharing, Slimmable, SubnetSampler, USNet
from thinner.elastic.subnets import extract, layout_of, recalibrate, switch
from thinner.elastic.tas import TAS
