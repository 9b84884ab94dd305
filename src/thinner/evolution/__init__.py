"""Evolution strategies behind one ask/tell interface. They maximise any function of a vector."""

from thinner.evolution.base import Evolution
from thinner.evolution.cma import CMAES
from thinner.evolution.gradients import PEPG, OpenAIES, ReinforceES
from thinner.evolution.natural import NES, SNES, XNES, AdaptiveXNES, ShapedNES
from thinner.evolution.selection import EDA, SimpleES, SimpleGA
from thinner.evolution.verb import maximize

__all__ = [
    "CMAES",
    "EDA",
    "NES",
    "PEPG",
    "SNES",
    "XNES",
    "AdaptiveXNES",
    "Evolution",
    "OpenAIES",
    "ReinforceES",
    "ShapedNES",
    "SimpleES",
    "SimpleGA",
    "maximize",
]
