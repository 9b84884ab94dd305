"""Quantization: precisions, and rounding to them in PyTorch."""
