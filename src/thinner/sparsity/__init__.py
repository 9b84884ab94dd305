"""Unstructured and N:M pruning: making single weights zero, at once or as the model trains."""

from thinner.sparsity import gradual, nest, one_shot, rewiring  # noqa: F401 (they register methods)
from thinner.sparsity.sparsifier import Sparsifier

__all__ = ["Sparsifier"]
