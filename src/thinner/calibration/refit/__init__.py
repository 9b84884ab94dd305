"""Fitting a shrunken model's layers, front to back, to what the original's layers gave."""

from thinner.calibration.refit.lockstep import Pair, refit

__all__ = ["Pair", "refit"]
