"""Rounding weights so that their errors cancel on the data.

Rounding each weight to its nearest value costs a pretrained CNN far more than rounding its activations does.
Here each column's error is made up for by the columns after it, as in GPTQ (Frantar et al., 2023).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from thinner.core.linalg import reversed_cholesky
from thinner.quantization.precision import Precision

_BLOCK = 64


def round_with_feedback(
    weight: Tensor, covariance: Tensor, precision: Precision, *, keep_zeros: bool = False
) -> Tensor:
    """Return a matrix in this precision that acts nearly as `weight` does on inputs of this covariance.

    Both may have a first axis of groups, as a depthwise convolution's do.
    """
    rows = weight.flatten(0, -2)
    scales = precision.scales(rows).view_as(weight)
    unit = scales.amax(-1, keepdim=True)
    # Each group's largest weight takes no feedback, or the group's scale would change.
    pinned = weight.abs() == precision.peaks(rows).view_as(weight)
    if keep_zeros:
        pinned |= weight == 0
    # From here on the shapes are (..., inputs, outputs), and each output is in units of its largest scale.
    exact, steps, pinned = (matrix.mT.contiguous() for matrix in (weight / unit, scales / unit, pinned))

    def nearest(column: int, aim: Tensor) -> Tensor:
        own, step, is_pinned = (each.narrow(-2, column, 1) for each in (exact, steps, pinned))
        return precision.nearest(torch.where(is_pinned, own, aim) / step) * step

    rounded = feed_back(exact, feedback_from(reversed_cholesky(covariance)).to(exact), nearest)
    return precision.nearest(rounded / steps).mT * scales


def feedback_from(root: Tensor) -> Tensor:
    """Return how much of each earlier column's error a column takes, given the `reversed_cholesky` factor."""
    return (root / root.diagonal(dim1=-2, dim2=-1).unsqueeze(-2)).mT.contiguous()


def feed_back(exact: Tensor, feedback: Tensor, nearest: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Round weights of the shape (..., inputs, outputs) input by input, each by `nearest(input, aim)`."""
    errors = torch.zeros_like(exact)
    for start in range(0, exact.shape[-2], _BLOCK):
        block = slice(start, start + _BLOCK)
        aims = exact[..., block, :] + feedback[..., block, :start] @ errors[..., :start, :]
        recent = errors[..., block, :]  # those that are yet to be rounded are zero
        parts = exact[..., block, :], aims, feedback[..., block, block], recent
        rows = zip(*(part.split(1, -2) for part in parts), strict=True)
        for column, (own, aim, shares, error) in enumerate(rows, start):
            torch.sub(own, nearest(column, (shares @ recent).add_(aim)), out=error)
    return exact - errors
