"""ONNX Runtime as a back end, in float and in int8."""

from thinner.backends.onnxruntime.backend import OnnxRuntime as OnnxRuntime
