"""Network morphisms: changes of architecture that keep a model's function, or most of it."""

from thinner.morphism import approximate, exact  # noqa: F401 (they register)
from thinner.morphism.autogrow import AutoGrow as AutoGrow
