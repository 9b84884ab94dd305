"""The least-squares correction of one layer's weight, which may have zeros that must stay."""

import torch
from torch import Tensor

from thinner.calibration.moments import Gram
from thinner.core.linalg import damp, definite, ridge_solve

_RIDGE = 2.0
"""The ridge, as a share of each input's variance, when there are as many rows as inputs."""
_ITERATIONS = 40


def correction(
    x: Tensor, miss: Tensor, weights: Tensor, *, shiftable: bool, live: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the D and d for which x D^T + d is closest to `miss` on weighted rows, under a ridge on D.

    The shift d is zero unless the layer is `shiftable`. With a mask `live`, D is zero outside the mask.
    """
    weights = (weights / weights.sum())[:, None]
    gram = Gram(x.shape[1], x)
    gram.add(x * weights.sqrt(), 1.0, ones=weights.sqrt()[:, 0])
    mean, covariance = gram.scatter(centred=shiftable)
    ridge = _RIDGE * x.shape[1] / len(x) + 1e-3
    covariance = definite(damp(covariance, ridge, ridge / 10 + 1e-3))
    shift = (weights * miss).sum(0) if shiftable else torch.zeros_like(miss[0])
    change = ridge_solve(covariance.double(), x.T @ (weights * (miss - shift))).to(x.dtype)
    if live is not None:
        change = closest_on(live, change.T, covariance).T
    return change.T, shift - mean @ change


def closest_on(live: Tensor, target: Tensor, covariance: Tensor, start: Tensor | None = None) -> Tensor:
    """Return the matrix, zero outside `live`, that best mimics `target` on inputs of this covariance.

    Each row is a problem of its own, and all take steps of preconditioned conjugate gradients together. No
    step adds to a row's error, so the result is at least as close as `start`, by default zeros.
    """
    found = torch.zeros_like(target) if start is None else start * live
    scale = live / covariance.diagonal()
    residual = (target - found) @ covariance
    direction = residual * scale
    size = (residual * direction).sum(1, keepdim=True)
    for _ in range(_ITERATIONS):
        bent = direction @ covariance
        step = (size / (direction * bent).sum(1, keepdim=True)).nan_to_num(0.0, 0.0, 0.0)
        found, residual = found + step * direction, residual - step * bent
        before, size = size, (residual.square() * scale).sum(1, keepdim=True)
        direction = residual * scale + (size / before).nan_to_num(0.0, 0.0, 0.0) * direction
    return found.where(live, 0)
