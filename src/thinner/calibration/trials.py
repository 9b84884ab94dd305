from thinner.calibration.backward import *  # noqa: F403  MOVED
