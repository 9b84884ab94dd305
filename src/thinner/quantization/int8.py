"""8-bit integer quantization of weights and activations."""

from thinner.quantization.precision import PRECISIONS, Precision

INT8 = Precision("int8", weight_bits=8, activation_bits=8, grid=range(-64, 65), static=True)
"""Weights use only half of their range. Without VNNI, x86 adds pairs of products in 16 bits, which larger
weights would saturate."""
WHOLE_BYTE = range(-127, 128)
"""The grid of weights that cannot saturate."""

PRECISIONS.add(INT8.name, INT8)
