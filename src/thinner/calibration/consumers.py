from thinner.calibration.taps import *  # noqa: F403  MOVED
