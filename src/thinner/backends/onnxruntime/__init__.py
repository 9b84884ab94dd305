"""ONNX Runtime as a back end, in float and in int8."""

from thinner.backends.onnxruntime.backend import PROVIDER_SUFFIX, OnnxRuntime

__all__ = ["PROVIDER_SUFFIX", "OnnxRuntime"]
