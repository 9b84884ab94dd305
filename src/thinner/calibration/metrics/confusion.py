# MOVED
from thinner.calibration.metrics.classes import Confusion  # noqa: F401
