"""The refit: correcting a shrunken model's layers by least squares, to give what the original's gave."""

from thinner.calibration.refit.lockstep import Pair, refit

__all__ = ["Pair", "refit"]
