"""A step with its weights: as a compiled module holds them, as a matrix, or applied by torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from thinner.core.errors import ThinnerError
from thinner.nn.sparse import Compiled, Program, Step

_IN_TORCH = ("relu", "relu6", "gelu", "silu", "sigmoid", "hardsigmoid", "hardswish")
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "identity": lambda x: x,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    **{name: getattr(F, name) for name in _IN_TORCH},
}


@dataclass(frozen=True, eq=False)
class SparseLayer:
    """A step with its non-zero `values`, a bit of `mask` for each weight, and `scales` if it has 8 bits."""

    step: Step
    mask: Tensor
    values: Tensor
    bias: Tensor
    scales: Tensor | None = None

    @classmethod
    def of(cls, step: Step, weight: Tensor, bias: Tensor | None = None, scales: Tensor | None = None) -> Self:
        """Make a layer from a dense weight."""
        flat = weight.detach().flatten().numpy()
        kept = flat != 0
        step = step.model_copy(update={"nonzeros": int(kept.sum())})
        bias = torch.zeros(step.outputs, dtype=torch.float32) if bias is None else bias.detach()
        mask, values = torch.from_numpy(np.packbits(kept)), torch.from_numpy(flat.compress(kept))
        return cls(step, mask, values, bias, scales)

    @classmethod
    def identity(cls, channels: int, bias: Tensor | None = None) -> Self:
        """Make a step with weights of one, for the sake of its bias, residual or activation."""
        step = Step(inputs=channels, outputs=channels, groups=channels)
        return cls.of(step, torch.ones(step.shape, dtype=torch.float32), bias)

    def ending(self, bias: Tensor | None = None) -> Self:
        """Return a step that only adds a bias and applies this one's activation."""
        step = self.step
        return self.identity(step.outputs, bias).changed(activation=step.activation, slope=step.slope)

    def changed(self, **fields: Any) -> Self:
        return replace(self, step=self.step.model_copy(update=fields))

    @property
    def density(self) -> float:
        """The share of its weights that are not zero."""
        return self.step.nonzeros / self.step.size

    def matrix(self) -> sparse.csr_array:
        """Return the values as (outputs, inputs x taps). Each group has its block on the diagonal."""
        step, width = self.step, self.step.size // self.step.outputs
        places = np.flatnonzero(np.unpackbits(self.mask.numpy(), count=step.size).view(bool))
        if len(places) != step.nonzeros:
            raise ThinnerError(
                f"The compiled weights of {step.layer!r} are damaged. Compile the model again."
            )
        rows = np.arange(step.outputs + 1)
        pointers = np.searchsorted(places, rows * width)
        shifts = (rows[:-1] - rows[:-1] // (step.outputs // step.groups)) * width
        columns = places - np.repeat(shifts, np.diff(pointers))
        return sparse.csr_array((self.values.numpy(), columns, pointers), (step.outputs, width * step.groups))

    def weight(self) -> Tensor:
        """Return the dense weight, in the dtype of the bias."""
        bits = self.mask[:, None] & self.mask.new_tensor([128 >> n for n in range(8)])
        kept = (bits > 0).flatten()[: self.step.size].view(self.step.shape)
        weight = self.bias.new_zeros(self.step.shape).masked_scatter(kept, self.values.to(self.bias.dtype))
        return weight if self.scales is None else weight * self.scales[:, None, None, None]

    def activate(self, y: Tensor) -> Tensor:
        leaky = self.step.activation == "leaky_relu"
        return F.leaky_relu(y, self.step.slope) if leaky else ACTIVATIONS[self.step.activation](y)

    def padded(self, x: Tensor) -> Tensor:
        """Add the step's border to an image."""
        rows, columns = self.step.padding
        return F.pad(x, (*columns, *rows), self.step.border) if any(rows + columns) else x


def layers_of(program: Program, mask: Tensor, values: Tensor, affine: Tensor) -> Iterator[SparseLayer]:
    """Yield each step with its part of a compiled module's tensors."""
    steps = program.steps
    masks = mask.detach().split([-(-step.size // 8) for step in steps])
    parts = values.detach().split([step.nonzeros for step in steps])
    rows = affine.detach().split([step.outputs for step in steps], 1)
    for step, bits, part, row in zip(steps, masks, parts, rows, strict=True):
        yield SparseLayer(step, bits, part, *row)


def fill(module: Compiled, layers: Sequence[SparseLayer]) -> None:
    module.mask.copy_(torch.cat([layer.mask for layer in layers]))
    module.values.detach().copy_(torch.cat([layer.values for layer in layers]))
    module.affine.detach()[0] = torch.cat([layer.bias for layer in layers])
    scales = [torch.ones_like(layer.bias) if layer.scales is None else layer.scales for layer in layers]
    module.affine.detach()[1:] = torch.cat(scales)


def run_dense(program: Program, layers: Sequence[SparseLayer], inputs: Sequence[Tensor]) -> Tensor:
    """Run a program in torch's own ops, for dtypes, devices and shapes that the kernels do not take."""
    operands = list(inputs)
    for layer in layers:
        step, x = layer.step, operands[layer.step.source]
        if step.pools:
            y = F.max_pool2d(layer.padded(x), step.kernel, step.stride)
        elif not step.layer:
            y = x
        elif program.spatial:
            x = layer.padded(x)
            y = F.conv2d(x, layer.weight(), layer.bias, step.stride, 0, step.dilation, step.groups)
        else:
            y = F.linear(x, layer.weight().flatten(1), layer.bias)
        operands.append(layer.activate(y if step.residual is None else y + operands[step.residual]))
    return operands[-1]


@dataclass(eq=False)
class Matrix:
    """A sparse matrix with `taps` columns for each channel, and what follows its product."""

    values: Callable[[], sparse.csr_array]
    """Only called to pack them, so that no second copy stays."""
    biases: np.ndarray
    channels: int
    taps: int = 1
    footprint: float = 1
    """How many tiles' worth of memory the taps of one channel read."""
    run: int = 1
    chunk: int = 1024
    """The most rows that take their turn on one tile of the input."""
    scales: np.ndarray | None = None
    pools: bool = False
    activation: str = "identity"
    slope: float = 0.0
    packs: dict[Any, Any] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, layer: SparseLayer, footprint: float) -> Self:
        """Return the matrix of a layer's weights."""
        step = layer.step
        return cls(
            layer.matrix,
            np.full(step.outputs, -np.inf, np.float32) if step.pools else layer.bias.contiguous().numpy(),
            step.inputs,
            prod(step.kernel),
            footprint,
            step.choice.run,
            scales=None if layer.scales is None else layer.scales.contiguous().numpy(),
            pools=step.pools,
            activation=step.activation,
            slope=step.slope,
        )
