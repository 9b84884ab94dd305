"""Quantization: the precisions that a model can be stored in, and rounding to them in PyTorch."""

from thinner.quantization.precision import PRECISIONS, Precision

__all__ = ["PRECISIONS", "Precision"]
