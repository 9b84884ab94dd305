from thinner.calibration.refit import *  # noqa: F403  MOVED
