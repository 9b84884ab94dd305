from thinner.distillation.distiller import *  # noqa: F403  MOVED
