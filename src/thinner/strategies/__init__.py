"""Published ways to spend a budget. Each proposes sizes, which its context costs, builds and evaluates."""

from thinner.strategies import ecc, energy_aware, morphnet, netadapt, ranks, width_mult  # noqa: F401 (they register)
from thinner.strategies.amc import AMC
from thinner.strategies.context import Proposal, StrategyContext
from thinner.strategies.evolve import Evolve
from thinner.strategies.strategy import Strategy

__all__ = ["AMC", "Evolve", "Proposal", "Strategy", "StrategyContext"]
