"""Published ways to spend a budget. Each proposes sizes, which a workshop costs, builds and judges."""

from thinner.strategies.amc import AMC
from thinner.strategies.context import Proposal, StrategyContext
from thinner.strategies.ecc import ECC
from thinner.strategies.ecc_energy import Meter, fit_energy
from thinner.strategies.enc import EncMap, EncSearch
from thinner.strategies.energy_aware import EnergyAware
from thinner.strategies.evolve import Evolve
from thinner.strategies.morphnet import MorphNet
from thinner.strategies.netadapt import NetAdapt
from thinner.strategies.strategy import Search, Strategy
from thinner.strategies.vbmf import VBMF
from thinner.strategies.width_mult import WidthMultiplier

__all__ = [
    "AMC",
    "ECC",
    "VBMF",
    "EncMap",
    "EncSearch",
    "EnergyAware",
    "Evolve",
    "Meter",
    "MorphNet",
    "NetAdapt",
    "Proposal",
    "Search",
    "Strategy",
    "StrategyContext",
    "WidthMultiplier",
    "fit_energy",
]
