"""Precisions: the number formats that a model can be quantized to, and rounding to them in PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from thinner.core.errors import ThinnerError, check_count
from thinner.core.plugins import Plugins

_LEAST_RANGE = 1e-30


@dataclass(frozen=True)
class Precision:
    """A way to store a layer's weights and inputs in few bits.

    A weight is a value of the grid times a scale. A format that rounds otherwise is a subclass.

    Args:
        name: What `precision=`, reports and latency tables call it.
        weight_bits: The bits in which a weight is stored.
        activation_bits: The bits to which a layer's input is rounded. None leaves inputs in float.
        group_size: How many neighbouring weights of one output share a scale. By default, all of them.
        grid: The values that a weight can take before it is scaled, in rising order. By default, the
            integers around zero that fit in `weight_bits`.
        static: Whether the range of a linear layer's input is fixed by calibration. If not, it is dynamic:
            the layer finds each sample's range as it runs.
        float_type: What all that is not quantized runs in: "float32" or "bfloat16".

    >>> Precision("int2", weight_bits=2, group_size=2).round_weights(torch.tensor([[4.0, 1.0, -0.5, 0.4]]))
    tensor([[ 4.0000,  0.0000, -0.5000,  0.5000]])
    """

    name: str
    weight_bits: int
    activation_bits: int | None = None
    group_size: int | None = None
    grid: Sequence[float] = ()
    static: bool = False
    float_type: str = "float32"

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.replace("-", "_").isidentifier()):
            raise ThinnerError(
                f"A precision's name is one word, as it goes into file names; got {self.name!r}."
            )
        check_count("weight_bits", self.weight_bits, 1)
        for option in ("activation_bits", "group_size"):
            if getattr(self, option) is not None:
                check_count(option, getattr(self, option), 1)
        half = 2 ** (self.weight_bits - 1)
        grid = self.grid if isinstance(self.grid, range) else tuple(self.grid) or range(1 - half, half)
        if not (2 <= len(grid) <= 2 * half and grid[-1] > 0 and list(grid) == sorted(set(grid))):
            raise ThinnerError(
                f"The grid of {self.name} needs 2 to {2 * half} rising values that end above 0; got {grid!r}."
            )
        object.__setattr__(self, "grid", grid)

    def __str__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        """Whether it only changes the type of floats, and quantizes nothing."""
        return self.name == self.float_type

    @property
    def label(self) -> str:
        """What latency tables call it. The time of a kernel does not depend on the grid."""
        return (
            self.name if self.is_float or self.float_type == "float32" else f"{self.name}+{self.float_type}"
        )

    @property
    def activation_steps(self) -> int:
        """The number of steps from one end of an input's range to the other."""
        return 2 ** (self.activation_bits or 0) - 1

    def peaks(self, weight: Tensor) -> Tensor:
        """Return, for each entry of a matrix (outputs, inputs), the largest magnitude in its group."""
        inputs = weight.shape[1]
        size = self.group_size or inputs
        groups = pad(weight.abs(), (0, -inputs % size)).unflatten(1, (-1, size))
        return groups.amax(2).repeat_interleave(size, 1)[:, :inputs]

    def scales(self, weight: Tensor) -> Tensor:
        """Return each entry's scale, which puts its group's largest magnitude on the top of the grid."""
        return self.peaks(weight).clamp(min=_LEAST_RANGE) / self.grid[-1]

    def nearest(self, values: Tensor) -> Tensor:
        """Return the values of the grid that are nearest to these."""
        if isinstance(self.grid, range) and self.grid.step == 1:
            return values.round().clamp(self.grid[0], self.grid[-1])
        grid = values.new_tensor(self.grid)
        return grid[torch.bucketize(values.contiguous(), (grid[1:] + grid[:-1]) / 2)]

    def round_weights(self, weight: Tensor) -> Tensor:
        """Round each entry of a weight (outputs, ...) to the nearest value that this precision can store."""
        matrix = weight.flatten(1)
        scales = self.scales(matrix)
        return (self.nearest(matrix / scales) * scales).view_as(weight)

    def round_activations(self, x: Tensor) -> Tensor:
        """Round a batch of inputs, each in its own range or, if static, all in the range of the batch."""
        if self.activation_bits is None:
            return x
        first_axis = 0 if self.static or x.ndim == 1 else 1
        axes = tuple(range(first_axis, x.ndim))
        span = x.amax(axes, keepdim=True).clamp(min=0) - x.amin(axes, keepdim=True).clamp(max=0)
        step = span.clamp(min=_LEAST_RANGE) / self.activation_steps
        return (x / step).round() * step


PRECISIONS = Plugins[Precision]("precision", "thinner.quantization")
"""The precisions that `precision=` can name. Each enters itself from its own file in this package."""
