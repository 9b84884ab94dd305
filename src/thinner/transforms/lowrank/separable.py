"""Replacing a k x k convolution by a 1x1, a depthwise k x k and a 1x1."""

from collections.abc import Sequence
from functools import cached_property
from math import log, prod

import numpy as np
import torch
from torch import Tensor, einsum

from thinner.core.linalg import ridge_solve
from thinner.graph.costs import Stage
from thinner.graph.layers import Window
from thinner.transforms.lowrank.form import Factorization, balance, pointwise, root
from thinner.transforms.lowrank.modes import alternate, outer
from thinner.transforms.lowrank.spatial import SpatialSplit
from thinner.transforms.lowrank.svd import LowRank

_RIDGE = 1e-3
"""Keeps components from growing large and cancelling, which int8 and training cannot follow."""
_MOMENTUM = 0.8
_SWEEPS, _POLISHES = (40, 200), (5, 20)
"""The fewest and the most. Within these, each kind of work may take `_EFFORT` multiply-adds."""
_EFFORT = 2e10
_TRIAL_SHARE, _TRIAL_SWEEPS = 0.25, 30


class Separable(Factorization):
    """W[o, c, k] = sum over r of U[o, r] D[k, r] V[c, r]: a CP decomposition with the window as one mode.

    Alternating least squares fits it as if A were the product of its marginals over c and over k. Steps
    under the full A then polish it. For its MACs it does about a third of the damage of the spatial split.
    """

    label = "separable"

    @staticmethod
    def suits(window: Window) -> bool:
        return prod(window.kernel) > 1

    @staticmethod
    def stages(whole: Stage, rank: int) -> list[Stage]:
        point = pointwise(whole.window)
        return [
            Stage(point, whole.inputs, rank),
            Stage(whole.window, rank, rank, depthwise=True),
            Stage(point, rank, whole.outputs),
        ]

    @classmethod
    def full_rank(cls, whole: Stage) -> int:
        return whole.weights // max(whole.inputs, whole.outputs, prod(whole.window.kernel))

    @cached_property
    def lost(self) -> Tensor:
        """An estimate of each component's damage, since this form has no spectrum.

        A share s of the weights does as well as s^p of a form that has one, and one quick fit gives p.
        """
        guide = self.forms[SpatialSplit if SpatialSplit.suits(self.window) else LowRank]
        spectrum = guide.lost.double().cpu().numpy()
        left = np.append(spectrum[::-1].cumsum()[::-1], 0.0)
        theirs, ours = (form.weights(self.whole, 1) / self.whole.weights for form in (guide, self))
        shares = np.arange(len(left)) * theirs
        rank = max(1, round(_TRIAL_SHARE / ours))
        damage = self.moments.damage(self.weight - self.product(self._fit(rank, _TRIAL_SWEEPS, 1)))
        matched = max(np.interp(-damage, -left, shares), 1e-6)
        power = np.clip(log(matched) / log(min(rank * ours, 0.9)), 0.4, 2)
        kept = np.arange(round(1 / ours) + 2) * ours
        # Where the guide is exact, this form still is not.
        curve = np.interp(kept**power, shares, left) + 0.01 * damage * (1 - kept).clip(0)
        return torch.from_numpy(-np.diff(curve, append=0.0))

    def factors(self, rank: int) -> Sequence[Tensor]:
        sweeps = np.clip(_EFFORT // (3 * rank * self.weight.numel()), *_SWEEPS)
        polishes = np.clip(_EFFORT // (3 * rank * self.moments.inputs.numel()), *_POLISHES)
        return self._fit(rank, int(sweeps), int(polishes))

    def product(self, factors: Sequence[Tensor]) -> Tensor:
        first, filters, last = factors
        return last @ _patterns(first.T, filters.T).T

    @cached_property
    def _roots(self) -> tuple[Tensor, Tensor]:
        """The Cholesky factors of A's marginals over the channels and over the window."""
        area = prod(self.window.kernel)
        a = self.moments.inputs.view(self.whole.inputs, area, self.whole.inputs, area)
        across = einsum("cjck->jk", a)
        return root(einsum("cjdj->cd", a) / area), root(across / across.diagonal().mean())

    def _fit(self, rank: int, sweeps: int, polishes: int) -> Sequence[Tensor]:
        w = (root(self.moments.gradients).T @ self.weight).view(self.whole.outputs, self.whole.inputs, -1)
        w = einsum("ock,cd,kl->odl", w, *self._roots)
        modes = alternate(w / (w.norm() + 1e-30), rank, sweeps, _ridge, _MOMENTUM)
        v, d = (
            torch.linalg.solve_triangular(whitening.T, factor, upper=True)
            for whitening, factor in zip(self._roots, modes, strict=True)
        )
        u, v, d = self._polish(v, d, polishes)
        size = d.norm(dim=0).clamp(min=1e-30)
        first, last = balance((v * size).T, u)
        return first, (d / size).T, last

    def _polish(self, v: Tensor, d: Tensor, steps: int) -> tuple[Tensor, Tensor, Tensor]:
        """Solve U by least squares, and step V and D in turn along their preconditioned gradients."""
        a, g = (m / m.diagonal().mean() for m in (self.moments.inputs, self.moments.gradients))
        target, sides = self.weight @ a, [v, d]
        reach = a @ _patterns(v, d)
        for step in range(steps + 1):
            patterns = _patterns(*sides)
            gram = patterns.T @ reach
            u = ridge_solve(gram, (target @ patterns).T, _ridge(gram, _RIDGE / 10)).T
            if step == steps:
                break
            mixing, pull = u.T @ g @ u, target.T @ (g @ u)
            for side, other in ((0, 1), (1, 0)):
                miss = (pull - reach @ mixing).view(len(v), len(d), -1)
                gradient = (miss * sides[other].unsqueeze(side)).sum(other)
                whitened = self._roots[other].T @ sides[other]
                gram = mixing * (whitened.T @ whitened)
                direction = ridge_solve(gram, gradient.T, _ridge(gram)).T
                direction = torch.cholesky_solve(direction, self._roots[side])
                change = _patterns(direction, sides[1]) if side == 0 else _patterns(sides[0], direction)
                moved = a @ change
                length = ((gradient * direction).sum() / (moved @ mixing * change).sum()).nan_to_num(0, 0, 0)
                sides[side], reach = sides[side] + length * direction, reach + length * moved
        return u, *sides  # type: ignore[return-value]


def _patterns(v: Tensor, d: Tensor) -> Tensor:
    """Return what each component reads of a patch, in the shape (channels x area, rank)."""
    return outer((v, d))


def _ridge(gram: Tensor, share: float = _RIDGE) -> Tensor:
    """Return a ridge for each component, in proportion to its own diagonal entry."""
    diagonal = gram.diagonal()
    return share * (diagonal + 1e-3 * diagonal.mean()) + 1e-30
