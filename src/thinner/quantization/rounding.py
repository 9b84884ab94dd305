"""Rounding weights so that their errors cancel on the data.

Rounding each weight to its nearest value costs a pretrained CNN far more than rounding its activations does.
Here each column's error is made up for by the columns after it, as in GPTQ (Frantar et al., 2023).
"""

import torch
from torch import Tensor

from thinner.core.linalg import reversed_cholesky
from thinner.quantization.precision import Precision

_BLOCK = 128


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
    root = reversed_cholesky(covariance)
    feedback = (root / root.diagonal(dim1=-2, dim2=-1).unsqueeze(-2)).mT.to(exact).contiguous()
    errors = torch.zeros_like(exact)
    for start in range(0, weight.shape[-1], _BLOCK):
        block = slice(start, start + _BLOCK)
        aims = exact[..., block, :] + feedback[..., block, :start] @ errors[..., :start, :]
        for column, aim in enumerate(aims.split(1, -2), start):
            here = (..., slice(column, column + 1), slice(None))
            aim = aim + feedback[here][..., start:column] @ errors[..., start:column, :]
            own, step = exact[here], steps[here]
            errors[here] = own - precision.nearest(torch.where(pinned[here], own, aim) / step) * step
    return precision.nearest((exact - errors) / steps).mT * scales
