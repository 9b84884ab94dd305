# MOVED
from thinner.calibration.refit.solve import closest_on  # noqa: F401
