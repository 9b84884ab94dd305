"""Evolution strategies behind one ask/tell interface. They maximise any function of a vector."""

from thinner.evolution.base import Evolution as Evolution
from thinner.evolution.gradients import NES as NES
from thinner.evolution.gradients import PEPG as PEPG
from thinner.evolution.gradients import SNES as SNES
from thinner.evolution.gradients import XNES as XNES
from thinner.evolution.gradients import AdaptiveXNES as AdaptiveXNES
from thinner.evolution.gradients import OpenAIES as OpenAIES
from thinner.evolution.gradients import ReinforceES as ReinforceES
from thinner.evolution.gradients import ShapedNES as ShapedNES
from thinner.evolution.selection import CMAES as CMAES
from thinner.evolution.selection import EDA as EDA
from thinner.evolution.selection import SimpleES as SimpleES
from thinner.evolution.selection import SimpleGA as SimpleGA
from thinner.evolution.verb import maximize as maximize
