"""8-bit integer quantization of weights and activations."""

from thinner.quantization.precision import PRECISIONS, Precision

INT8 = Precision("int8", weight_bits=8, activation_bits=8, grid=range(-64, 65))
"""Weights use only half of their range, since larger ones overflow on processors without VNNI."""

PRECISIONS.add(INT8.name, INT8)
