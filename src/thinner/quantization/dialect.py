"""What the int8 quantizer needs to know of a runtime's kernels."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    """Where a runtime wants QuantizeLinear and DequantizeLinear, so that it fuses them into int8 kernels."""

    layers: Collection[str]
    """The ops with an int8 kernel, of Conv, ConvTranspose, Linear, and MatMul for two activations."""
    products: tuple[str, ...] = ()
    """How the names of the kernels for convolutions and products end."""
    between: Collection[str] = ()
    """The other ops that can stay in int8 between two convolutions."""
    fused: Collection[str] = ()
    """The ops that a kernel applies to its result before it rounds that."""
    rounds_outputs: bool = False
    """Whether an int8 convolution can only write int8. Its bias is then in integers too."""
    free_multiplies: bool = False
    """Whether a factor on each channel costs nothing before a rounding."""
    symmetric: Collection[str] = ()
    """The kinds of layer whose inputs must have a zero point of 0, or "all" for every tensor, signed."""
    lanes: int = 1
    """A convolution with fewer input channels runs faster with channels of zeros added."""
    slow_resize: bool = False
    """Whether matrix products shrink an image of few channels faster than its Resize does."""
