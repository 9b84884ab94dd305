"""The CP decomposition of a convolution."""

from collections.abc import Sequence
from functools import cached_property, partial
from math import ceil

import numpy as np
import torch
from torch import Tensor

from thinner.graph.costs import Stage
from thinner.registry import register
from thinner.transforms.lowrank.form import along, mean_ridge, pointwise
from thinner.transforms.lowrank.modes import Multilinear, alternate, outer

_SWEEPS, _TRIAL_SWEEPS = 150, 20
_RIDGE = 1e-3
"""Keeps components from growing large and cancelling, the instability that the paper reports."""


@register(
    "cp",
    "factorization",
    paper="Speeding-up CNNs Using Fine-tuned CP-Decomposition, Lebedev 2015",
    needs=("data",),
)
class CP(Multilinear):
    """Replace a convolution by a 1x1, a depthwise d x 1, a depthwise 1 x d and a 1x1.

    K[t, s, i, j] = sum over r of A[t, r] B[s, r] C[i, r] D[j, r], in R (S + 2 d + T) weights. The paper fits
    K by nonlinear least squares and picks ranks by hand. Here alternating least squares fits K with its
    channels whitened by the data, and the allocator picks the ranks.
    """

    label = "cp"

    @staticmethod
    def stages(whole: Stage, rank: int) -> list[Stage]:
        point, axes = pointwise(whole.window), range(len(whole.window.kernel))
        lines = (Stage(along(whole.window, axis), rank, rank, depthwise=True) for axis in axes)
        return [Stage(point, whole.inputs, rank), *lines, Stage(point, rank, whole.outputs)]

    @classmethod
    def full_rank(cls, whole: Stage) -> int:
        return whole.weights // max(whole.inputs, whole.outputs, *whole.window.kernel)

    @staticmethod
    def patterns(leading: Sequence[Tensor]) -> Tensor:
        return outer([factor.T for factor in leading]).T

    @cached_property
    def lost(self) -> Tensor:
        """An estimate, as there is no spectrum: quick fits at three ranks, joined on a log scale."""
        most = max(self.most(self.whole), 1)
        ranks = sorted({0, ceil(most / 12), ceil(most / 3), most})
        fits = [0 * self.weight, *(self.product(self._fit(rank, _TRIAL_SWEEPS)) for rank in ranks[1:])]
        damage = np.minimum.accumulate([self.moments.damage(self.weight - fit) for fit in fits])
        curve = np.exp(np.interp(range(most + 1), ranks, np.log(damage.clip(1e-300))))
        return torch.from_numpy(-np.diff(curve, append=0.0))

    def factors(self, rank: int) -> Sequence[Tensor]:
        return self._fit(rank, _SWEEPS)

    def _fit(self, rank: int, sweeps: int) -> Sequence[Tensor]:
        kernel = self.whitened.unflatten(2, self.window.kernel)
        ridge = partial(mean_ridge, share=_RIDGE)
        inward, *lines = alternate(kernel / (kernel.norm() + 1e-30), rank, sweeps, ridge, precise=True)
        return self.completed(inward, *(line.T for line in lines))
