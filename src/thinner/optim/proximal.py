"""Proximal operators. For a penalty P, each gives the y that minimises |y - x|^2 / 2 + threshold P(y)."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from sklearn.isotonic import isotonic_regression
from torch import Tensor

Prox: TypeAlias = Callable[[Tensor, Any], Tensor]
"""A function from a tensor and a threshold, which is a number or a tensor, to a new tensor."""


def soft_threshold(x: Tensor, threshold: Tensor | float) -> Tensor:
    """Apply the operator of the L1 norm: sign(x) max(|x| - threshold, 0)."""
    return x.sign() * (x.abs() - threshold).clamp(min=0)


def group_threshold(x: Tensor, threshold: Tensor | float, dim: int | Sequence[int] = 0) -> Tensor:
    """Apply the operator of the group lasso, which multiplies each group by max(1 - threshold / norm, 0).

    There is a group for each position along the axes `dim`. In a convolution's weight, 0 gives filters,
    1 gives input channels, (1, 2, 3) gives positions in the filters, and () gives the whole layer.
    """
    norms = _norms(x, dim)
    return x * ratio(soft_threshold(norms, threshold), norms).to(x.dtype)


def owl_threshold(x: Tensor, thresholds: Tensor) -> Tensor:
    """Apply the operator of the ordered weighted L1 norm. The i-th largest value gets the i-th threshold.

    The thresholds must fall. Values that they would put out of order are pooled, and end with one magnitude.
    """
    sizes, order = x.abs().flatten().sort(descending=True, stable=True)
    lowered = sizes.double().cpu() - thresholds.double().cpu()
    pooled = torch.from_numpy(isotonic_regression(lowered.numpy(), y_min=0, increasing=False).copy())
    return x.sign() * sizes.scatter(0, order, pooled.to(sizes)).view(x.shape)


def growl_threshold(x: Tensor, thresholds: Tensor, dim: int | Sequence[int] = 1) -> Tensor:
    """Apply `owl_threshold` to the norms of the groups, which `dim` names as in `group_threshold`."""
    norms = _norms(x, dim)
    return x * ratio(owl_threshold(norms, thresholds), norms).to(x.dtype)


def ratio(new: Tensor, old: Tensor) -> Tensor:
    """Return the factor from one norm to another, or zero where the old norm is zero."""
    return torch.where(old > 0, new / old, 0)


def _norms(x: Tensor, dim: int | Sequence[int]) -> Tensor:
    kept = {axis % x.ndim for axis in ([dim] if isinstance(dim, int) else dim)}
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    others = [axis for axis in range(x.ndim) if axis not in kept]
    return torch.linalg.vector_norm(x, dim=others, keepdim=True) if others else x.abs()
