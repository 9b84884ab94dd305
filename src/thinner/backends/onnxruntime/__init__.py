"""ONNX Runtime as a back end, in float and in int8."""
