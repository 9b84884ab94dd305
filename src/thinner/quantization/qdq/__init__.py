"""The int8 quantizer, which writes ONNX files with QuantizeLinear and DequantizeLinear (QDQ).

It works on a model's exported graph, which it runs in PyTorch, so what it simulates is what it writes.
`quantizer.py` leads through the steps.
"""
