from thinner.calibration.metrics.vision import *  # noqa: F403  MOVED
