"""Linear algebra on covariance matrices that may be close to singular: damping and ridge regression."""

import torch
from torch import Tensor

_RETRIES = 4


def ridge_solve(gram: Tensor, rhs: Tensor, ridge: Tensor | float = 0.0) -> Tensor:
    """Solve (gram + diag(ridge)) X = rhs for one or more symmetric, positive semi-definite `gram`.

    The work is done in the dtype of `gram`, and X has that of `rhs`. `ridge` is one number, or one for each
    row. It is raised tenfold, a few times at most, while rounding leaves the sum without a Cholesky factor.

    >>> ridge_solve(torch.eye(2), torch.tensor([[4.0], [8.0]]), ridge=3.0).tolist()
    [[1.0], [2.0]]
    """
    for retry in range(_RETRIES + 1):
        damped = gram.clone()
        damped.diagonal(dim1=-2, dim2=-1).add_(ridge * 10**retry)
        factor, failed = torch.linalg.cholesky_ex(damped, check_errors=retry == _RETRIES)
        if not failed.any():
            break
    return torch.cholesky_solve(rhs.to(gram.dtype), factor).to(rhs.dtype)


def reversed_cholesky(matrix: Tensor) -> Tensor:
    """Return the upper triangular R with R R^T = matrix, which is a Cholesky factor in reverse order.

    Error feedback, as in GPTQ and SparseGPT, reads from R how later columns make up for an earlier one.
    """
    flipped = matrix.flip(-2, -1)
    factor, failed = torch.linalg.cholesky_ex(flipped)
    if failed.any():
        factor = torch.linalg.cholesky(definite(flipped))
    return factor.flip(-2, -1)


def definite(matrix: Tensor) -> Tensor:
    """Damp a covariance further, in place, if rounding has left it without a Cholesky factor.

    That happens to a wide layer whose inputs vary little about their means.
    """
    for share in (1e-2, 1e-1, 1, 10):
        if not torch.linalg.cholesky_ex(matrix).info:
            break
        damp(matrix, share, share)
    return matrix


def damp(matrix: Tensor, own: float, shared: float) -> Tensor:
    """Add to each diagonal entry, in place, a share of itself and a share of a typical one."""
    diagonal = matrix.diagonal().clamp_(min=0)
    # Capping keeps a few huge entries, which transformers have, from setting the scale.
    typical = float(diagonal.minimum(diagonal.quantile(0.95)).mean()) or float(diagonal.mean()) or 1e-20
    diagonal.mul_(1 + own).add_(shared * typical)
    return matrix
