"""The back ends that serve a language model from packed weights: llama.cpp, and compressed-tensors."""

from thinner.backends.language.base import WeightsBackend
from thinner.backends.language.compressed_tensors import CompressedTensors
from thinner.backends.language.llama_cpp import LlamaCpp

__all__ = ["CompressedTensors", "LlamaCpp", "WeightsBackend"]
