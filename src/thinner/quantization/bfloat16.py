"""bfloat16: float32 with 8 bits of precision in place of 24, and the same range."""

from torch import Tensor

from thinner.quantization.precision import PRECISIONS, Precision


class _BFloat16(Precision):
    def round_weights(self, weight: Tensor) -> Tensor:
        return weight.bfloat16().to(weight.dtype)

    def round_activations(self, x: Tensor) -> Tensor:
        return self.round_weights(x)


BFLOAT16 = _BFloat16("bfloat16", weight_bits=16, activation_bits=16, float_type="bfloat16")

PRECISIONS.add(BFLOAT16.name, BFLOAT16)
