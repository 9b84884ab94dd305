"""Neural architecture search by evolving a model with morphisms."""

from thinner.search.lemonade import Lemonade as Lemonade
from thinner.search.neuro_cell import NeuroCell as NeuroCell
