"""Network morphisms: changes of architecture that keep a model's function, or most of it."""

from thinner.morphism import approximate, deeper, filters, separable, wider  # noqa: F401 (they register)
from thinner.morphism.growth_hook import AutoGrow

__all__ = ["AutoGrow"]
