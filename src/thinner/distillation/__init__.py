"""Knowledge distillation: the losses, the methods built from them, and the hook that applies one."""

from thinner.distillation import features, logits  # noqa: F401 (they register methods)
from thinner.distillation.distiller import Distiller
from thinner.distillation.taps import Tap

__all__ = ["Distiller", "Tap"]
