"""The least-squares correction of one layer."""

from torch import Tensor

from thinner.calibration.moments import Gram
from thinner.calibration.refit.sparse import closest_on
from thinner.core.linalg import damp, definite, ridge_solve

_RIDGE = 2.0
"""The ridge, as a share of each input's variance, when there are as many rows as inputs."""


def correction(
    x: Tensor, miss: Tensor, weights: Tensor, *, shiftable: bool, live: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """D and d for which x D^T + d comes closest to `miss` on weighted rows, under a ridge on D.

    With a mask `live`, D is zero elsewhere.
    """
    weights = (weights / weights.sum())[:, None]
    gram = Gram(x.shape[1], x)
    gram.add(x * weights.sqrt(), 1.0, ones=weights.sqrt()[:, 0])
    mean, covariance = gram.scatter(centred=shiftable)
    ridge = _RIDGE * x.shape[1] / len(x) + 1e-3
    covariance = definite(damp(covariance, ridge, ridge / 10 + 1e-3))
    shift = (weights * miss).sum(0) * shiftable
    change = ridge_solve(covariance.double(), x.T @ (weights * (miss - shift))).to(x.dtype)
    if live is not None:
        change = closest_on(live, change.T, covariance).T
    return change.T, shift - mean @ change
