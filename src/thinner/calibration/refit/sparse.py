"""Least squares for a weight whose zeros must stay."""

from torch import Tensor

_ITERATIONS = 40


def closest_on(live: Tensor, target: Tensor, covariance: Tensor, start: Tensor | None = None) -> Tensor:
    """The matrix, zero outside `live`, whose outputs are closest to the target's on inputs of a covariance.

    Each row is a problem of its own, and all take steps of preconditioned conjugate gradients together. No
    step adds to a row's error, so the result is at least as close as `start`, by default zeros.
    """
    found = target * 0 if start is None else start * live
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
