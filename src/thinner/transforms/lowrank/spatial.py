"""Splitting a k x k convolution into a k x 1 and a 1 x k."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, einsum

from thinner.core.linalg import ridge_solve
from thinner.graph.costs import Stage
from thinner.graph.layers import Window
from thinner.transforms.lowrank.form import Factorization, along, balance, mean_ridge, principal, root

_ALTERNATIONS, _RIDGE = 4, 1e-6


class SpatialSplit(Factorization):
    """W[o, c, i, j] = sum over r of H[o, r, j] V[r, c, i], after Jaderberg et al. (2014).

    An SVD gives the best V if A is the product of its marginals over (c, i) and over j. From there the
    two factors are improved in turn under the full A.
    """

    label = "split"

    @staticmethod
    def suits(window: Window) -> bool:
        return len(window.kernel) == 2 and min(window.kernel) > 1

    @staticmethod
    def stages(whole: Stage, rank: int) -> list[Stage]:
        down, across = (along(whole.window, axis) for axis in range(2))
        return [Stage(down, whole.inputs, rank), Stage(across, rank, whole.outputs)]

    @property
    def _covariance(self) -> Tensor:
        """A, with axes (c i, j, c i, j)."""
        columns = self.window.kernel[1]
        return self.moments.inputs.view(-1, columns, len(self.moments.inputs) // columns, columns)

    @cached_property
    def _decomposition(self) -> tuple[Tensor, Tensor, Tensor]:
        """The spectrum, the right vectors, and the root of the marginal over (c, i) that whitens them."""
        a = self._covariance
        across = einsum("xjxk->jk", a)
        down = root(einsum("xjyj->xy", a) / a.shape[1])
        w = self.weight.view(len(self.weight), -1, a.shape[1])
        w = einsum("oxj,jk->okx", w, root(across / across.diagonal().mean())).flatten(0, 1) @ down
        w = (root(self.moments.gradients).T @ w.view(len(self.weight), -1)).view(-1, len(down))
        return *principal(w.T @ w), down

    @property
    def lost(self) -> Tensor:
        return self._decomposition[0]

    def factors(self, rank: int) -> Sequence[Tensor]:
        _, vectors, down = self._decomposition
        first = torch.linalg.solve_triangular(down.T, vectors[:, :rank], upper=True).T
        a = self._covariance.permute(0, 1, 3, 2).contiguous()
        target = (self.weight @ self.moments.inputs).view(len(self.weight), *a.shape[:2])
        for step in range(_ALTERNATIONS + 1):
            reach = (first @ a.flatten(1)).view(rank, *a.shape[1:])
            rhs = einsum("oxj,rx->rjo", target, first)
            gram = einsum("rjkx,sx->rjsk", reach, first).flatten(2).flatten(0, 1).double()
            second = ridge_solve(gram, rhs.flatten(0, 1), mean_ridge(gram, _RIDGE)).reshape(rhs.shape)
            if step < _ALTERNATIONS:
                first = first + self._improvement(second, reach, target, a, down)
        return balance(first, second.flatten(0, 1).T)

    def _improvement(self, second: Tensor, reach: Tensor, target: Tensor, a: Tensor, down: Tensor) -> Tensor:
        """Return the best step for V along its gradient, preconditioned by the marginals of A."""
        weighted = second @ self.moments.gradients
        mixing = einsum("rjo,sko->rjsk", weighted, second)
        gradient = einsum("rjo,oxj->rx", weighted, target) - einsum("rjsk,skjx->rx", mixing, reach)
        left = einsum("rjsk,jk->rs", mixing, einsum("xjkx->jk", a)).double()
        direction = torch.cholesky_solve(ridge_solve(left, gradient, mean_ridge(left, _RIDGE)).T, down).T
        moved = (direction @ a.flatten(1)).view_as(reach)
        curvature = (einsum("rjsk,skjx->rx", mixing, moved) * direction).sum()
        return direction * ((gradient * direction).sum() / curvature).nan_to_num(0.0, 0.0, 0.0)

    def product(self, factors: Sequence[Tensor]) -> Tensor:
        first, second = factors
        return einsum("orj,rx->oxj", second.view(len(second), len(first), -1), first).flatten(1)
