"""Unstructured pruning: making single weights zero, which the sparse back end turns into speed."""

from thinner.transforms.zeros.transform import Zeros

__all__ = ["Zeros"]
